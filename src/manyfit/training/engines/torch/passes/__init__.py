"""Passes over a step that has been recorded on PyTorch. `TorchTrace` applies them.

simplifying   takes out the calls that change no bit
adam          fuses Adam's update
stacking      joins the recordings of several models into one
"""
