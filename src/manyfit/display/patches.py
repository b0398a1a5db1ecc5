"""The patches of Python that the live display in a terminal needs."""

from manyfit.system.patching import Patch

_REASON = "The display has to be erased before anybody prints, or it would mix with their text."

STDOUT = Patch("sys:stdout", _REASON)
STDERR = Patch("sys:stderr", _REASON)
