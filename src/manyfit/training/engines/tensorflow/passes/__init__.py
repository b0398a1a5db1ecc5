"""Passes over a step that TensorFlow has traced. `TensorFlowTrace` chooses and applies them.

replay     rebuilds a plain graph's step for XLA; `philox` keeps its random numbers
stacking   joins the steps of several models into one graph
"""
