"""Passes over a step that has been recorded on PyTorch. `TorchTrace` applies them.

stacking   joins the recordings of several models into one
"""
