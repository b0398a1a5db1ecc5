"""`manyfit doctor --benchmark`: small sweeps of the usual kinds of model, against stock Keras.

cases       the models and their made-up data
measuring   one case's sweep, in a process of its own
"""
