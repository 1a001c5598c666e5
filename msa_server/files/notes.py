"""What a reader has to say of a file that it could read."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Notes:
    # How many of each kind of thing, named in the plural.
    left_out: Counter[str] = field(default_factory=Counter)
    remarks: list[str] = field(default_factory=list)

    def leave_out(self, things: str, count: int = 1) -> None:
        if count:
            self.left_out[things] += count

    def remark(self, text: str) -> None:
        if text not in self.remarks:
            self.remarks.append(text)

    def add(self, other: "Notes") -> None:
        self.left_out += other.left_out
        for text in other.remarks:
            self.remark(text)

    def __str__(self) -> str:
        """All of them in one line, which is empty if there are none."""
        counts = ", ".join(f"{things} ({count:,})" for things, count in self.left_out.items())
        return "; ".join([f"left out {counts}", *self.remarks] if counts else self.remarks)
