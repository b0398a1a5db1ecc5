"""Computes the frozen part of a model once for all trials, and trains only its head.

cut            does that for one phase of a trial, and notices when a callback has outdated it
  recording      observes a model's calls, as a `graph`, which can be run again
  rowwise        tells which calls keep the rows of a batch apart
  augmentation   tells which of the others only draw from a generator of their own
  division       divides the graph into the frozen part and the head
  halves         the two as Keras models, which the backends can trace
  part           runs the frozen part, and tells when two are the same
  sources        the batches that a head reads, computed once for a group
  arrays         those of arrays, computed once for all trials
  tables         where their features lie, which the workers of a host fill together
"""
