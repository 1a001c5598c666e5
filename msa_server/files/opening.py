"""Opens a file, a gzip of one, or standard input, as bytes that can be read more than once."""

import contextlib
import gzip
import io
import os
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import IO

from msa_core.errors import InvalidArgument, NotFound
from msa_server.files.notes import Notes
from msa_server.files.reading import Reading
from msa_server.limits import NESTED_FILES, require_unpacked

STDIN = Path("-")
_GZIP = b"\x1f\x8b"


@dataclass(frozen=True)
class File:
    # For messages.
    name: str
    # Its suffix, such as ".csv".
    kind: str
    data: IO[bytes]
    reading: Reading
    notes: Notes = field(default_factory=Notes)
    # A reader that may take long calls this as it goes, so as not to be taken for hung.
    show_progress: Callable[[], None] = lambda: None
    # A reader whose memory doesn't depend on the file's size says first how many bytes it takes.
    make_room: Callable[[int], None] = lambda _: None
    # How many files it is within.
    depth: int = 0
    # Its size before it was unpacked, if it is a gzip.
    packed: int = 0

    def embedded(self, name: str, kind: str, content: bytes, encoding: str | None = None) -> "File":
        """A file within this one, such as an attachment. They share their notes."""
        if self.depth >= NESTED_FILES:
            raise InvalidArgument(f"{name} is within more than {NESTED_FILES} other files")
        reading = replace(self.reading, text="", encoding=encoding)
        return replace(self, name=name, kind=kind, data=io.BytesIO(content), reading=reading, depth=self.depth + 1)

    def size(self) -> int:
        size = self.data.seek(0, os.SEEK_END)
        self.data.seek(0)
        return size

    def head(self, size: int) -> bytes:
        self.data.seek(0)
        head = self.data.read(size)
        self.data.seek(0)
        return head


def kind_of(path: PurePath) -> str:
    return (path.with_suffix("") if path.suffix.lower() == ".gz" else path).suffix.lower()


@contextlib.contextmanager
def open_file(path: Path, reading: Reading, kind: str | None = None) -> Iterator[File]:
    name = "standard input" if path == STDIN else str(path)
    try:
        with (
            contextlib.nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb") as data,
            open_data(name, kind or kind_of(path), data, reading, once=path == STDIN) as file,
        ):
            yield file
    except FileNotFoundError:
        raise NotFound(f"there is no file {name}") from None
    except OSError as error:
        raise InvalidArgument(f"can't read {name}: {error.strerror or error}") from None


@contextlib.contextmanager
def open_data(name: str, kind: str, data: IO[bytes], reading: Reading, once: bool = False) -> Iterator[File]:
    """What can be read only `once`, or is compressed, goes through a temporary file and never through memory."""
    with contextlib.ExitStack() as stack:

        def spooled(source: IO[bytes] | gzip.GzipFile, packed: int = 0) -> IO[bytes]:
            copy = stack.enter_context(tempfile.TemporaryFile())
            while piece := source.read(1 << 20):
                copy.write(piece)
                if packed:
                    require_unpacked(name, copy.tell(), packed)
            copy.flush()
            return copy

        file = File(name, kind, spooled(data) if once or not data.seekable() else data, reading)
        if file.head(2) == _GZIP:
            try:
                packed = file.size()
                file = replace(file, data=spooled(gzip.GzipFile(fileobj=file.data, mode="rb"), packed), packed=packed)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise InvalidArgument(f"{name} is a damaged gzip file: {error}") from None
        file.data.seek(0)
        yield file
