"""Small programs of the kinds that people write for Keras, with no thought of manyfit.

Each is a function that returns a builder, and the data and other arguments of `fit`. They run on
every backend, and their data is the same in each call. `oracle.py` holds them to stock Keras.
"""
