"""`fit`.

In the caller:

    call         `fit` itself
    arguments    its arguments, checked
      options    those that a parameter may set
    run          a run that is under way, for `fit`, searches and populations
    inputs       the data, checked
      kinds, arrays, tables, classes   what it is; as arrays; DataFrames; sorted labels
      columns    the order of a DataFrame's columns
      nest       arrays in tuples, lists and dicts
    pipeline     runs a data set once for all trials
    plan         from models and parameters to trials
      folds      the rows of each, in a cross-validation
      limits     how many there may be, and how large their parameters
      order      a guess at each one's kind and length
    pruning      who stops the trials that fall behind; `asha` is one way
    coordinator  carries out the scheduler's decisions
      cores, errands, faults   spare threads; functions for held trials; errors of the hardware
    ledger       commits what workers report; `resuming` keeps what a later call needs
      frozen     a snapshot as JSON and raw arrays
    hiring       which workers a call gets, and their scheduler
    crews        the workers: a pool's, or the caller itself
      gangs, muster, luggage   one model on several hosts; its members; files on other hosts
    direction    whether a metric's name says that higher is better
    places       where the user's code keeps state; `shared_state` refuses changes to shared data
    file_use     the files that the user's code opens; `dataset_files` has those of a data set
    grafts       what a population tells its members
    inference    `Results.evaluate` and `predict`
    in_place     hands trained weights back to the caller's own models

In a worker, the only place that imports Keras: `worker/` and `engines/`. Between them: `protocol`.
"""
