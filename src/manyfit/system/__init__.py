"""Every call that differs between Linux, macOS and Windows, and the tools that all layers use.

memory     shared memory, and how much memory is free; `huge_pages` makes it faster to fill
allocator  keeps freed memory for the next training step
disk       the cache's folders
locks      a lock between processes
stdio      C's output buffer
process/   child interpreters, MPI ranks, and a process's cores and memory
patching   `Patch`, by which every layer declares what it replaces in other packages
stopwatch  where a worker's time goes
timings    measurements that this machine remembers between runs
"""
