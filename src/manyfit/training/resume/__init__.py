"""What lets a later call go on where this one ends, however it ends.

The modules:

    archive     `Archive`, through which the ledger uses the others
    origins     what a trial's result depends on, and the error that names a change in it
    dependencies  what trials were seen to read and get; `input_files` compares the files
    shelf       matches trials with what the directory holds: keep, go on, or begin
    scribe      writes checkpoints in the background
    marks       the checkpoints of held trials, committed as a set
    interrupts  Ctrl-C and SIGTERM
    reviving    the models of kept trials, for which no worker has sent anything
"""
