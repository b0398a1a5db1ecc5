"""Changes to a framework's functions, which last as long as a block."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def wrapping(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """A call of this function of a class or module is one of `wrapper(function, ...)`.

    That holds on every thread.
    """
    function, is_own = getattr(owner, name), name in vars(owner)

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    setattr(owner, name, wrapped)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, function)
        else:
            delattr(owner, name)
