"""Lets a later call go on where this one ends, however it ends.

run_store          `RunStore`, through which the trial table uses the others
generations        the store of a population, whose checkpoints are committed as a set
resume_plan        matches trials with what the directory holds: keep, go on, or begin
origins            what a trial's result depends on, and the error that names a change in it
dependencies       what trials were seen to read and get; `input_files` compares the files
checkpoint_writer  writes checkpoints in the background
interrupts         Ctrl-C and SIGTERM
model_loading      loads the models of kept trials, for which no worker has sent anything
"""
