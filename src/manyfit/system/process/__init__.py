"""Child interpreters that cannot outlive their caller, and the limits that a process runs under.

child             starts an interpreter, through `posix` or `windows`
supervisor        the child's first code, which ends it with its caller
link              the byte stream between the two
progress_counter  a number that the caller can read after the child's death
exit              whether a process has ended, and how
usage             the cores and the memory of this process
ranks             processes that an MPI launcher started, with `final_output` and `patches`
launcher          what such a process says to its launcher

This file imports none of them, because a new interpreter has to reach `supervisor` first.
"""
