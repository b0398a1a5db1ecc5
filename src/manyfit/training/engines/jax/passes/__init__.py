"""Passes over a step that JAX has traced. `JaxTrace` applies them before it takes a fingerprint.

lifting    makes inputs of the scalar constants
"""
