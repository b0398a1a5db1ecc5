"""The caller's side of `fit`: it starts the workers, sends them trials and records the results.

fit             `manyfit.fit`
run             a run that is under way, for `fit`, searches and populations
coordinator     carries out the scheduler's decisions, and takes in the workers' reports
epoch_sharing   has equal trials train their common epochs once; `beginnings` keeps those
held_trials     the coordinator of a population, whose trials stay in their workers
trial_table     one `TrialRecord` for each trial, committed to the directory when it ends
in_place        gives trained weights to the caller's own models
executor_setup  chooses the workers of a call, and makes their scheduler
executors       the workers: those of a pool, or the caller itself
gangs           workers on several hosts that train one model; `gang_placement` chooses them
inference       `Results.evaluate` and `Results.predict`
ensembles       out-of-fold predictions and ensembles, whose members `greedy` chooses
"""
