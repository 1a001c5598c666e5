"""Repeats a sheet's merged cells in each place that they cover, as its rows go by."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class Area(NamedTuple):
    """Rows count from 1 and columns from 0. Both ranges are those of the merged cell."""

    rows: range
    columns: range


class MergedCells:
    def __init__(self, areas: Iterable[Area] = ()) -> None:
        self._by_first_row: defaultdict[int, list[Area]] = defaultdict(list)
        # Those that the rows have reached, with their values.
        self._open: list[tuple[Area, str]] = []
        for area in areas:
            self.add(area)

    def add(self, area: Area) -> None:
        self._by_first_row[area.rows.start].append(area)

    def fill(self, number: int, cells: list[str]) -> None:
        """Give it each row in turn. One that has nothing of its own stays blank."""
        for area in self._by_first_row.pop(number, ()):
            if area.columns.start < len(cells) and cells[area.columns.start]:
                self._open.append((area, cells[area.columns.start]))
        self._open = [(area, value) for area, value in self._open if number in area.rows]
        for area, value in self._open if any(cells) else ():
            cells += [""] * (area.columns.stop - len(cells))
            cells[area.columns.start : area.columns.stop] = [value] * len(area.columns)
