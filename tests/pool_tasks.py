"""Tasks that the standard library's pool can run too: it needs them in a module."""

import os
import time
from pathlib import Path

greeting = None


def square(x):
    return x * x


def describe(*args, **kwargs):
    return args, kwargs


def pid(_=None):
    return os.getpid()


def refuse_three(x):
    if x == 3:
        raise KeyError(x)
    return x


def wait_for(path):
    """Return the path's name once it exists."""
    path = Path(path)
    while not path.exists():
        time.sleep(0.005)
    return path.name


def touch(path):
    Path(path).touch()


def touch_slowly(path):
    """Make the file after a while, or raise at once for None."""
    path = Path(path)
    time.sleep(0.2)
    path.touch()


def set_greeting(*words):
    global greeting
    greeting = " ".join(words)


def greet(name):
    return f"{greeting}, {name}"


def make_generator():
    return (x for x in range(3))
