"""Counts what costs a GPU its time, such as uploads and compilations, for `doctor --benchmark`."""

from collections import Counter

#: How often each thing has happened in this process.
counts: Counter[str] = Counter()
