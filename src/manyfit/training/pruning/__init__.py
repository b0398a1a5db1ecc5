"""Stops trials that do worse than the others.

pruner    the `Pruner` protocol, which the coordinator calls
asha      asynchronous successive halving
registry  the algorithms that `fit(pruner=...)` takes

A new algorithm gets a file like `asha.py`, with a frozen dataclass of settings and a `Pruner` that
is made from them, and a line in `registry.py`. Export the settings from `manyfit`.
"""
