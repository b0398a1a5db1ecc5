"""Which trial does what, on which worker: events in, decisions out; no I/O, clock or framework.

machine   takes each trial from its opening to its end
lives     the phases on that way
packer    which waiting trial gets which worker, within its device's memory
    bins      each device's workers, and what they hold
    waiting   the trials that have none yet
    homes     the workers that have compiled each kind
    needs     how much memory each of them needs
    crowd     how many at once still make a device faster
hardware  what there is to share out
"""

from manyfit.scheduler import decisions, events
from manyfit.scheduler.hardware import Device
from manyfit.scheduler.state_machine import Scheduler

__all__ = ["Device", "Scheduler", "decisions", "events"]
