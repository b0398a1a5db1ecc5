"""Decides which trial runs on which worker: events in, decisions out; no I/O, clock or Keras.

events         what the scheduler is told
decisions      what it answers
hardware       the devices that it shares out
state_machine  takes each trial from its opening to its end
trial_status   the phases on that way
packer         gives each waiting trial a worker, within its device's memory
    accounts      each device's workers, and the memory that they hold
    waiting       the queue of trials that have no worker yet
    affinity      the workers that have compiled each kind of trial
    memory_needs  how much memory each trial needs
    concurrency   how many trials at once still make a device faster
"""

from manyfit.scheduler import decisions, events
from manyfit.scheduler.hardware import Device
from manyfit.scheduler.state_machine import Scheduler

__all__ = ["Device", "Scheduler", "decisions", "events"]
