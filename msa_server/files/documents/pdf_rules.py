"""The thin level lines on a PDF's page. A PDF has no struck-through text, but only such lines drawn over it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import pypdfium2
from pypdfium2 import raw

# In points.
_THICKEST = 2.5
# In ems above the baseline. An underline lies below this, and a table's border or a root's bar above.
_LOWEST = 0.15
_HIGHEST = 0.45


class _Rule(NamedTuple):
    height: float
    left: float
    right: float


class Rules:
    def __init__(self, page: pypdfium2.PdfPage) -> None:
        self._rules = sorted([*_drawn(page), *_struck_by_reviewers(page)])
        self._heights = [rule.height for rule in self._rules]

    def strike(self, left: float, right: float, baseline: float, size: float) -> bool:
        """True if one crosses the character that lies there."""
        first = bisect_left(self._heights, baseline + _LOWEST * size)
        last = bisect_right(self._heights, baseline + _HIGHEST * size)
        middle = (left + right) / 2
        return first < last and any(rule.left < middle < rule.right for rule in self._rules[first:last])


def _drawn(page: pypdfium2.PdfPage) -> Iterator[_Rule]:
    for path in page.get_objects([raw.FPDF_PAGEOBJ_PATH], max_depth=1):
        left, bottom, right, top = path.get_bounds()
        if top - bottom <= _THICKEST < right - left:
            # The bounds of a stroked line reach past its ends by about its thickness.
            overhang = (top - bottom) / 2
            yield _Rule((top + bottom) / 2, left + overhang, right - overhang)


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
