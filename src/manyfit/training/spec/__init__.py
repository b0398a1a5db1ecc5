"""What to train, as values that the caller and the workers share. Nothing here imports Keras.

arguments             the arguments of `fit`, checked; `options` has those that a parameter may set
inputs                the data arguments, from `fit` to a trial's two parts
  kinds, conversion     recognizes data sets; turns all else into arrays
  nest                  arrays in tuples, lists and dicts
  columns, folds        the order of a DataFrame's columns; the rows of a cross-validation
  missing_classes       the warning for a split that leaves a class out
plan                  turns models and parameters into trials, within `limits`
trial                 `TrialSpec`, which is one of those trials
order                 guesses each trial's architecture and length
script                a builder that also trains its model, or says how
messages              all that the coordinator and a worker say to each other
pieces                sends a large model or snapshot without holding it in memory
member_commands       what a population asks of its members
gang                  what the workers of one model on several hosts know of each other
serialized_snapshot   a trial's state as JSON and raw arrays
errors                `SkipTrial` and `SetupError`
hardware_errors       recognizes a lack of memory and a broken GPU by the error's text
tuning                the thresholds that tests vary
"""
