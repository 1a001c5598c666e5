"""The arithmetic of an adapted search, on scores and texts alone. docs/retrieval.md says what each part gains."""

from typing import TypeAlias

# By passage number.
Scores: TypeAlias = dict[int, float]
