"""A file's bytes as text, whatever saved it."""

import codecs
import contextlib
import io
import logging
from collections.abc import Iterator
from typing import TextIO

from charset_normalizer import from_bytes

from msa_core.errors import InvalidArgument
from msa_server.files.opening import File

log = logging.getLogger(__name__)

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_WESTERN = "cp1252"
_PIECE_BYTES = 1 << 20


@contextlib.contextmanager
def open_text(file: File, declared: str | None = None) -> Iterator[TextIO]:
    """With Unix line ends. `declared` is the encoding that the content names, if any."""
    text = io.TextIOWrapper(file.data, _encoding(file, declared))
    try:
        yield text
    finally:
        if not text.closed:  # A reader that was abandoned ends after its file.
            text.detach()


def read_text(file: File, declared: str | None = None) -> str:
    with open_text(file, declared) as text:
        return text.read()


def _encoding(file: File, declared: str | None) -> str:
    """One that decodes the whole file, so that no document is stored before a wrong guess shows."""
    head = file.head(_PIECE_BYTES)
    if marked := next((encoding for mark, encoding in _MARKS if head.startswith(mark)), None):
        if _first_fault(file, marked) is None:
            return marked
        raise InvalidArgument(f"{file.name} begins as {marked}, but is damaged")
    # Other encodings are almost never valid UTF-8, except UTF-16 without its mark, which is half zeros.
    wide = head.count(0) > len(head) / 8
    fault = head if wide else _first_fault(file, "utf-8")
    if fault is None:
        return "utf-8"
    with contextlib.suppress(LookupError):
        if declared and _first_fault(file, declared) is None:
            return declared
    if (guess := _guess(fault, wide)) and _first_fault(file, guess) is None:
        log.warning("%s isn't UTF-8, and was read as %s", file.name, guess)
        return guess
    raise InvalidArgument(f"{file.name} isn't text in any encoding that could be detected; save it as UTF-8")


def _first_fault(file: File, encoding: str) -> bytes | None:
    """The first piece of the file that the encoding can't decode."""
    decoder, piece = codecs.getincrementaldecoder(encoding)(), b""
    try:
        while following := file.data.read(_PIECE_BYTES):
            decoder.decode(piece := following)
        decoder.decode(b"", final=True)
    except UnicodeError:
        return piece
    finally:
        file.data.seek(0)
    return None


def _guess(sample: bytes, wide: bool) -> str | None:
    if wide:
        match = from_bytes(sample, cp_isolation=["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]).best()
        return match.encoding if match and "\0" not in str(match) else None
    # Accents among ASCII fit many code pages equally well, and Windows' Western one is the likely one.
    mostly_ascii = len(sample.translate(None, bytes(range(128)))) < len(sample) / 4
    western = from_bytes(sample, cp_isolation=[_WESTERN]).best() if mostly_ascii else None
    match = western or from_bytes(sample).best()
    return match.encoding if match else None
