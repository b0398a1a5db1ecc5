"""Passes over a step that TensorFlow has traced.

reading    writes a graph as a listing; `philox` keeps its random numbers
actions    TensorFlow's operations as the lines of a listing
loops      reads a recurrent layer's loop as a `scan`, without its `lists`; `hoisting` lightens it
rewriting  puts faster forms of convolutions and poolings in it, which are made of `primitives`
xla        tells whether XLA can take that listing
stacking   joins the steps of several models into one graph
"""
