"""The straight lines on a PDF's page. They are all that it has of struck-through text, and of a table's cells."""

import ctypes
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import pypdfium2
from pypdfium2 import raw

from msa_server.files.documents.lines import Box

# In points: a filled shape this thin is a line, and lines that end this near each other meet.
_THICKEST = 2.5
_REACH = 1.5
# In ems above the baseline. An underline lies below this, and a table's border or a root's bar above.
_LOWEST = 0.15
_HIGHEST = 0.45
# A page with more is a drawing or a map, in which rules mean nothing.
_MOST_SEGMENTS = 20_000
_position = attrgetter("position")


class _Rule(NamedTuple):
    # A level rule's height, or an upright one's distance from the left.
    position: float
    start: float
    end: float


class Rules:
    def __init__(self, page: pypdfium2.PdfPage) -> None:
        level = list(_struck_by_reviewers(page))
        upright = []
        for left, bottom, right, top in _thin_boxes(page):
            if right - left > _THICKEST >= top - bottom:
                level.append(_Rule((top + bottom) / 2, left, right))
            elif top - bottom > _THICKEST >= right - left:
                upright.append(_Rule((left + right) / 2, bottom, top))
        self._level = _joined(level)
        self._upright = _joined(upright)

    def strike(self, left: float, right: float, baseline: float, size: float) -> bool:
        """True if one crosses the character that lies there."""
        return _any_between(self._level, baseline + _LOWEST * size, baseline + _HIGHEST * size, (left + right) / 2)

    def divide(self, left: float, right: float, height: float) -> bool:
        """True if an upright one stands between two points."""
        return _any_between(self._upright, left, right, height)

    def cell_at(self, x: float, y: float) -> Box | None:
        """The smallest box of rules around the point. An underline doesn't reach its sides, and so is no edge."""
        sides = _either_side(self._upright, x, y, y)
        if not sides:
            return None
        left, right = sides
        ends = _either_side(self._level, y, left, right)
        return Box(left, ends[0], right, ends[1]) if ends else None


def _any_between(rules: list[_Rule], low: float, high: float, along: float) -> bool:
    within = rules[bisect_left(rules, low, key=_position) : bisect_right(rules, high, key=_position)]
    return bool(within) and any(rule.start < along < rule.end for rule in within)


def _either_side(rules: list[_Rule], position: float, start: float, end: float) -> tuple[float, float] | None:
    """The nearest two of the rules that run all the way from `start` to `end`."""
    crossed = [rule.position for rule in rules if rule.start - _REACH < start and end < rule.end + _REACH]
    index = bisect_left(crossed, position)
    return (crossed[index - 1], crossed[index]) if 0 < index < len(crossed) else None


def _joined(rules: list[_Rule]) -> list[_Rule]:
    """A table's borders are often drawn a cell at a time."""
    joined: list[_Rule] = []
    for rule in sorted(rule._replace(position=round(2 * rule.position) / 2) for rule in rules):
        if joined and joined[-1].position == rule.position and rule.start <= joined[-1].end + _REACH:
            joined[-1] = joined[-1]._replace(end=max(rule.end, joined[-1].end))
        else:
            joined.append(rule)
    return joined


def _thin_boxes(page: pypdfium2.PdfPage) -> Iterator[Box]:
    """Each stroke, and each filled rectangle. The caller keeps those that are thin."""
    paths = list(page.get_objects([raw.FPDF_PAGEOBJ_PATH], max_depth=1))
    if sum(map(raw.FPDFPath_CountSegments, paths)) > _MOST_SEGMENTS:
        return
    fill, stroke = ctypes.c_int(), ctypes.c_int()
    for path in paths:
        raw.FPDFPath_GetDrawMode(path, fill, stroke)
        for points in _outlines(path):
            shapes = pairwise(points) if stroke.value else [points]
            for shape in shapes:
                xs, ys = zip(*shape, strict=True)
                yield Box(min(xs), min(ys), max(xs), max(ys))


def _outlines(path: pypdfium2.PdfObject) -> list[list[tuple[float, float]]]:
    """The corners of each of a path's figures that has no curve."""
    matrix = path.get_matrix()
    x, y = ctypes.c_float(), ctypes.c_float()
    outlines: list[list[tuple[float, float]]] = []
    for index in range(raw.FPDFPath_CountSegments(path)):
        segment = raw.FPDFPath_GetPathSegment(path, index)
        kind = raw.FPDFPathSegment_GetType(segment)
        if kind == raw.FPDF_SEGMENT_BEZIERTO:
            return []
        if kind == raw.FPDF_SEGMENT_MOVETO or not outlines:
            outlines.append([])
        raw.FPDFPathSegment_GetPoint(segment, x, y)
        outlines[-1].append(matrix.on_point(x.value, y.value))
    return outlines


def _struck_by_reviewers(page: pypdfium2.PdfPage) -> Iterator[_Rule]:
    corners = raw.FS_QUADPOINTSF()
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        if raw.FPDFAnnot_GetSubtype(annotation) == raw.FPDF_ANNOT_STRIKEOUT:
            for box in range(raw.FPDFAnnot_CountAttachmentPoints(annotation)):
                raw.FPDFAnnot_GetAttachmentPoints(annotation, box, corners)
                across = (corners.x1, corners.x2, corners.x3, corners.x4)
                yield _Rule((corners.y1 + corners.y2 + corners.y3 + corners.y4) / 4, min(across), max(across))
        raw.FPDFPage_CloseAnnot(annotation)
