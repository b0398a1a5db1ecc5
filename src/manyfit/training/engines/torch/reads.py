"""The values of Python's that a recorded step has read, and so holds as constants."""

from __future__ import annotations

from typing import Any


class Reads:
    def __init__(self, model: Any) -> None:
        self._model = model

    def are_unchanged(self) -> bool:
        return False
