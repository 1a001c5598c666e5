"""A file's bytes as text, whatever saved it."""

import contextlib
import io
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import chardet

from msa_core.errors import InvalidArgument
from msa_server import limits
from msa_server.files.opening import File, open_file
from msa_server.files.reading import Reading

# Lines of plain ASCII say nothing of an encoding, and would only drown the few lines that do.
_TELLING = re.compile(rb"[\0\x80-\xff]|\x1b\$|charset")
_TELLING_MARKS = (b"\0", b"\x1b$", b"charset")
_LINE_BYTES = 1024
_BLOCK = 1 << 20
# The largest document fits, even where JSON has escaped each of its letters.
LONGEST_RECORD = 3 * limits.DOCUMENT_BYTES + _BLOCK
TOO_LONG = f"it has more than {LONGEST_RECORD} characters; a document's limit is {limits.DOCUMENT_BYTES} bytes"
_SAMPLE_LINES = 1000
# A few accents fit many code pages about equally, and Windows' Western one is then by far the likeliest. With this
# much added to its confidence, chardet was right on 41 of 45 texts of a line or two, and without it on 36.
_PRIORS: dict[str | None, float] = {"Windows-1252": 0.03}
_REPLACEMENT = "\ufffd"


@contextlib.contextmanager
def open_text(file: File) -> Iterator[TextIO]:
    """With Unix line ends. A byte that isn't text becomes U+FFFD."""
    text = io.TextIOWrapper(file.data, file.reading.encoding or _detect(file), "replace")
    try:
        yield text
    except UnicodeError as error:
        raise InvalidArgument(f"{file.name} isn't in {text.encoding}: {error}") from None
    finally:
        # A reader that was abandoned ends after its file.
        if not text.closed:
            text.detach()


def read_text(file: File) -> str:
    with open_text(file) as text:
        return "".join(checked(text, file))


def text_at(path: Path) -> str:
    with open_file(path.expanduser(), Reading()) as file:
        return read_text(file)


def checked(lines: Iterable[str], file: File) -> Iterator[str]:
    """Passes the lines on without a byte order mark, and notes the bytes that weren't text."""
    for number, line in enumerate(lines):
        file.notes.leave_out("unreadable characters", line.count(_REPLACEMENT))
        yield line if number else line.removeprefix("\ufeff")


def bounded_lines(text: TextIO, file: File) -> Iterator[str | None]:
    """As `checked`, with None for a line that no document could be, which is never held whole."""
    held: list[str] = []
    length = 0
    for piece in chain(checked(iter(partial(text.readline, _BLOCK), ""), file), [None]):
        if piece is not None:
            length += len(piece)
            held.append(piece)
            if length > LONGEST_RECORD:
                held.clear()
        if length and (piece is None or piece.endswith("\n")):
            line = None if length > LONGEST_RECORD else "".join(held)
            held.clear()
            length = 0
            yield line


def _detect(file: File) -> str:
    file.data.seek(0)
    blocks = iter(lambda: file.data.read(_BLOCK) + file.data.readline(_LINE_BYTES), b"")
    telling = (block for block in blocks if not block.isascii() or any(mark in block for mark in _TELLING_MARKS))
    lines = (line for block in telling for line in iter(partial(io.BytesIO(block).readline, _LINE_BYTES), b""))
    sample = b"".join(islice(filter(_TELLING.search, lines), _SAMPLE_LINES))
    file.data.seek(0)

    # chardet rules UTF-8 out for a single stray byte, and would then garble all the rest.
    decoded = sample.decode(errors="ignore")
    stray_bytes = len(sample) - len(decoded.encode())
    if 0 < 2 * stray_bytes <= sum(not character.isascii() for character in decoded):
        return "utf-8"
    guesses = chardet.detect_all(sample, ignore_threshold=True, prefer_superset=True)
    encoding = max(guesses, key=lambda guess: guess["confidence"] + _PRIORS.get(guess["encoding"], 0))["encoding"]
    if encoding is None:
        raise InvalidArgument(f"{file.name} isn't text; if it is, name its encoding with --encoding")
    if not sample.isascii() and not encoding.lower().startswith("utf"):
        file.notes.remark(f"it was read as {encoding}, and --encoding names another if that is wrong")
    return encoding
