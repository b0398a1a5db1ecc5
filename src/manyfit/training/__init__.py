"""`fit`, in layers. Each imports only from those above it here.

spec         what to train: arguments, data, the plan and the messages; no Keras
pruning      the algorithms that stop trials which fall behind
inspection   looks into the user's objects, and observes the files that they read
compat       Keras's insides, in each version and on each backend
batches      the data in a worker, behind the protocol `Batches`
distribute   one model on several GPUs or hosts
engines      the stock and the compiled loop, behind the protocol `Engine`
trainer      the worker's side: its loop, and the trials that live in it
resume       lets a later call go on where this one ends
run          the caller's side: `fit`, and the coordinator
"""
