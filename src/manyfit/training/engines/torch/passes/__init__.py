"""Passes over a step that has been recorded on PyTorch. The `recorder` applies them.

simplifying   takes out the calls that change no bit
views         shortens chains of views
variance      computes batch normalization's in two passes
adam          fuses Adam's update
stacking      joins the recordings of several models into one
"""
