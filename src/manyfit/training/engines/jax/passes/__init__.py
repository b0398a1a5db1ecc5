"""Passes over a step that JAX has traced. `JaxTrace` applies them before it takes a fingerprint.

reading    writes a jaxpr as a listing, whose sizes and constants `listings` then takes out
bind       a primitive as one of its actions
rewriting  puts faster forms of convolutions and poolings in it, which are made of `primitives`
products   a faster form of products with more than two axes, which `rewriting` puts in too
scans      takes products out of the loop of a recurrent layer
"""
