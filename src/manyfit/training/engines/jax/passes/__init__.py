"""Passes over a step that JAX has traced. `JaxTrace` applies them before it takes a fingerprint.

reading    writes a jaxpr as a listing, whose sizes and constants `listings` then takes out
rewriting  puts faster forms of convolutions and poolings in it, which are made of `primitives`
"""
