"""A list of records of whole numbers that holds no Python object for each."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, overload

import numpy

Record = TypeVar("Record", bound=tuple[int, ...])


class Records(Sequence[Record]):
    def __init__(self, kind: Callable[..., Record], rows: Any) -> None:
        """`kind` is a NamedTuple, and `rows` are some of that kind or an array [records, fields]. They are copied."""
        self._kind = kind
        width = len(kind._fields)  # type: ignore[attr-defined]
        self._array = numpy.array(rows, numpy.int64).reshape(len(rows), width)

    def __len__(self) -> int:
        return len(self._array)

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> "Records[Record]": ...
    def __getitem__(self, index: int | slice) -> "Record | Records[Record]":
        rows = self._array[index]
        return Records(self._kind, rows) if isinstance(index, slice) else self._kind(*rows.tolist())

    def __iter__(self) -> Iterator[Record]:
        return (self._kind(*row) for row in self._array.tolist())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> numpy.ndarray:
        return numpy.array(self._array, dtype) if copy else numpy.asarray(self._array, dtype)
