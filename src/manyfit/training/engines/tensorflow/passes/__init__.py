"""Passes over a step that TensorFlow has traced.

reading    writes a graph as a listing; `philox` keeps its random numbers
rewriting  puts faster forms of convolutions and poolings in it, which are made of `primitives`
xla        tells whether XLA can take that listing
stacking   joins the steps of several models into one graph
"""
