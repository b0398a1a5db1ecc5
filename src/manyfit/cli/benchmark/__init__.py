"""`manyfit doctor --benchmark`: small sweeps of the usual kinds of model, against stock Keras.

cases       the models and their made-up data
measuring   one case's sweep; as a program, it prints a line of JSON for each case
table       the same as lines to read
"""
