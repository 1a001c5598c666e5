"""Text as it lies on a printed page. Positions are in points, along and across the direction of writing."""

from dataclasses import dataclass
from typing import NamedTuple

# A cell that goes with an earlier line is this short, or the line's first cell is.
_SHORT_CHARACTERS = 25


class Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float


class Fragment(NamedTuple):
    """Words on one line with no wide gap among them: a line of one column, or of one cell."""

    text: str
    left: float
    right: float
    # Its place in the order that the file draws them in.
    order: int
    # The rules around it, if it has them on all sides.
    cell: Box | None = None


@dataclass
class Line:
    # From left to right.
    fragments: list[Fragment]
    # It grows up the page.
    baseline: float
    size: float
    is_bold: bool = False
    # Its distance from the page's foot, as a share of the page's height.
    height: float = 0.5
    # Its fragments weren't drawn one after another.
    is_gathered: bool = False
    # Set if it stands for a whole table: each of its cells, as lines.
    rows: list[list[list[str]]] | None = None

    @property
    def text(self) -> str:
        return " ".join(fragment.text for fragment in self.fragments)

    def gather(self, fragments: list[Fragment]) -> None:
        self.fragments = sorted(self.fragments + fragments, key=lambda fragment: fragment.left)
        self.is_gathered = True

    def has_room_for(self, other: "Line") -> bool:
        """True if the other is level with this one, covers none of it, and isn't a neighbouring column's prose."""
        is_cell = len(other.text) <= _SHORT_CHARACTERS and not other.text[0].islower()
        if not is_cell and not (len(self.fragments[0].text) <= _SHORT_CHARACTERS and self.text[-1] not in ".!?"):
            return False
        is_level = abs(self.baseline - other.baseline) < 0.3 * min(self.size, other.size)
        pairs = ((own, new) for own in self.fragments for new in other.fragments)
        return is_level and all(own.right <= new.left or new.right <= own.left for own, new in pairs)
