"""Computes the frozen part of a model once for all trials, and trains only its head.

graph     a model's calls as a flat list, which can be run again
recording observes those calls
rowwise   tells which of them keep the rows of a batch apart
division  divides the graph into the frozen part and the head
halves    the two as Keras models, which the backends can trace
part      runs the frozen part, and tells when two are the same
tables    the features of each row, which the workers of a host fill together
sources   the batches that a head reads
cut       puts these together for one phase of a trial, and notices when that is outdated
"""
