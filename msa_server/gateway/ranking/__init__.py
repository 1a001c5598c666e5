"""The arithmetic of an adapted search, on scores and texts alone."""

from typing import TypeAlias

# By passage number.
Scores: TypeAlias = dict[int, float]
