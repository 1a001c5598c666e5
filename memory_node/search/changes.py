"""The two entries of a shard's log."""

from typing import NamedTuple


class Addition(NamedTuple):
    number: int
    version: int
    chunks: int


class Removal(NamedTuple):
    number: int
    version: int
