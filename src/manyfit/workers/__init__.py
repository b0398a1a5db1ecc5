"""Worker processes: how they are launched, what is said to them, and what they do with it.

In the caller:

    launch         the `Worker` protocol, and `LocalWorker`
    output         forwards what a worker prints
    screen         shows it, with one progress bar at a time
    death          explains why a worker died
    mps_clients    takes a worker off NVIDIA's MPS before it is killed

On both sides:

    messages       all that a caller and a worker say to each other
    channel        sends those messages, with their shared memory
    context        `manyfit.current()`

In the worker:

    main           the loop that answers messages
    calls          makes the calls of a task
    port           the worker's end of a session
    growth         tells when the worker should be replaced for its size
    output_marks   marks whose output follows
    pin            keeps the worker to its devices
    memory_limits  keeps the worker to its share of a GPU's memory
    gpu_check      notices a framework that falls back to the CPU
    device_queue   gives a replacement the queue item that its predecessor took
    nesting        `multiprocessing` inside a task
    repairs        works around faults of the frameworks
    patches        the attributes that these modules replace
"""

from manyfit.workers.port import Port

__all__ = ["Port"]
