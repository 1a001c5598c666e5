"""A caller's choices on how files are read."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field

from msa_core.errors import InvalidArgument, quoted


@dataclass(frozen=True)
class Reading:
    # The names of columns or keys. Left empty, `id` and `text` are used where a table has them.
    id: str = ""
    text: str = ""
    title: str = "title"
    metadata_columns: tuple[str, ...] = ()
    # For every document. A record's own takes precedence.
    metadata: Mapping[str, object] = field(default_factory=dict)
    # A suffix that overrides a single file's own.
    kind: str | None = None
    # Of text files. None detects each one's.
    encoding: str | None = None
    # False leaves scans and images unread even where the `ocr` extra is installed.
    ocr: bool = True
    # False also reads what .gitignore names in a folder, and its dependencies, build output and secrets.
    ignore: bool = True
    # The id of a text on standard input.
    stdin_id: str = "stdin"

    def __post_init__(self) -> None:
        if self.encoding and not is_encoding(self.encoding):
            raise InvalidArgument(f"{quoted(self.encoding)} isn't an encoding; try one such as utf-8 or cp1252")

    @property
    def text_column(self) -> str:
        return self.text or "text"


def is_encoding(name: str) -> bool:
    try:
        io.TextIOWrapper(io.BytesIO(b"text"), name, "replace").read()
    except (LookupError, ValueError):
        return False
    return True
