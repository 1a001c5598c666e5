"""Text as it lies on a printed page. Positions are in points, along and across the direction of writing."""

from dataclasses import dataclass
from typing import NamedTuple


class Fragment(NamedTuple):
    """Words on one line with no wide gap among them: a line of one column, or of one cell."""

    text: str
    left: float
    right: float
    # Its place in the order that the file draws them in.
    order: int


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

    @property
    def text(self) -> str:
        return " ".join(fragment.text for fragment in self.fragments)

    def gather(self, fragments: list[Fragment]) -> None:
        self.fragments = sorted(self.fragments + fragments, key=lambda fragment: fragment.left)
        self.is_gathered = True

    def has_room_for(self, other: "Line") -> bool:
        """True if the other is on the same baseline, and covers none of this one."""
        is_level = abs(self.baseline - other.baseline) < 0.3 * min(self.size, other.size)
        pairs = ((own, new) for own in self.fragments for new in other.fragments)
        return is_level and all(own.right <= new.left or new.right <= own.left for own, new in pairs)
