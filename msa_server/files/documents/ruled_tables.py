"""Finds the tables of a printed page whose cells have borders. A cell's text may then wrap or be centred freely."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias

from msa_server.files.documents.lines import Box, Fragment, Line

# A cell's texts by their baselines.
_Texts: TypeAlias = dict[float, str]

# In points. Borders that are doubled, or drawn twice, lie within this of each other.
_NEAR = 4.0


def with_ruled_tables(lines: list[Line]) -> list[Line]:
    """Each table becomes one line that has `rows`, where its first text stood."""
    cells: defaultdict[Box, _Texts] = defaultdict(dict)
    for line in lines:
        for fragment in line.fragments:
            if fragment.cell:
                earlier = cells[fragment.cell].get(round(line.baseline), "")
                cells[fragment.cell][round(line.baseline)] = f"{earlier} {fragment.text}".strip()
    tables = [(boxes, rows) for boxes in _groups(list(cells)) if (rows := _rows({box: cells[box] for box in boxes}))]
    table_of = {box: index for index, (boxes, _) in enumerate(tables) for box in boxes}

    placed = set()
    result = []
    for line in lines:
        outside: list[Fragment] = []
        for fragment in line.fragments:
            index = table_of.get(fragment.cell) if fragment.cell else None
            if index is None:
                outside.append(fragment)
            elif index not in placed:
                placed.add(index)
                result.append(replace(line, fragments=[fragment], rows=tables[index][1]))
        if outside:
            result.append(replace(line, fragments=outside))
    return result


def _groups(boxes: list[Box]) -> list[list[Box]]:
    """The boxes of each table, which follow each other down the page without a gap."""
    groups: list[list[Box]] = []
    bottom = 0.0
    for box in sorted(boxes, key=lambda box: -box.top):
        if not groups or box.top < bottom - _NEAR:
            groups.append([])
            bottom = box.bottom
        groups[-1].append(box)
        bottom = min(bottom, box.bottom)
    return groups


def _rows(cells: dict[Box, _Texts]) -> list[list[list[str]]]:
    """Each cell as its lines. Nothing if the boxes are only frames around text."""
    lefts = _distinct([box.left for box in cells])
    tops = _distinct([box.top for box in cells])[::-1]
    if len(lefts) < 2 or len(tops) < 2:
        return []
    rows = []
    for top in tops:
        crossed = [box for box in cells if box.bottom < top - _NEAR < box.top]
        row = [next((cells[box] for box in crossed if box.left < left + _NEAR < box.right), {}) for left in lefts]
        if _holds_several_rows(row):
            baselines = sorted({baseline for texts in row for baseline in texts}, reverse=True)
            rows += [[[texts[baseline]] if baseline in texts else [] for texts in row] for baseline in baselines]
        else:
            rows.append([[texts[baseline] for baseline in sorted(texts, reverse=True)] for texts in row])
    return rows


def _holds_several_rows(row: list[_Texts]) -> bool:
    """Some tables rule only their columns. Several lines of bare numbers in one cell give that away."""
    numbers = (sum(not any(map(str.isalpha, text)) for text in texts.values()) for texts in row)
    return sum(len(texts) > 1 for texts in row) > 1 and max(numbers) > 1


def _distinct(positions: list[float]) -> list[float]:
    ordered = sorted(positions)
    return ordered[:1] + [later for earlier, later in pairwise(ordered) if later - earlier > _NEAR]
