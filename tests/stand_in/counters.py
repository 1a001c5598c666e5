"""Counts what costs a GPU time, and remembers which line asked for it."""

import contextlib
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch

_INTERNAL = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/", contextlib.__file__)
_ORIGIN_FRAMES = 3
_open = []


@dataclass(eq=False)
class Counts:
    """What every thread of this process has done. Its `str` says where each wait and copy came from."""

    # Times that the host stood still until the device had caught up. A blocking copy is one.
    waits: int = 0
    uploads: int = 0
    downloads: int = 0
    # Operations that the host gave to the device. A graph's replay is one, and a view is none.
    launches: int = 0
    replays: int = 0
    # By (kind, cause, calling lines).
    origins: Counter = field(default_factory=Counter, repr=False)

    def __str__(self):
        lines = [f"{n} {kind}: {cause} at {place}" for (kind, cause, place), n in self.origins.most_common()]
        return "\n".join([repr(self), *lines])


@contextlib.contextmanager
def counting():
    counts = Counts()
    _open.append(counts)
    try:
        yield counts
    finally:
        _open.remove(counts)


def count(kind, cause=None):
    """Adds one to the field `kind`. With a cause, the calling lines are kept too."""
    for counts in _open.copy():
        setattr(counts, kind, getattr(counts, kind) + 1)
        if cause:
            counts.origins[kind, cause, _calling_lines()] += 1


def _calling_lines():
    lines = []
    frame = sys._getframe()
    while frame and len(lines) < _ORIGIN_FRAMES:
        filename = frame.f_code.co_filename
        if not filename.startswith(_INTERNAL):
            lines.append(f"{'/'.join(filename.split('/')[-2:])}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(lines)
