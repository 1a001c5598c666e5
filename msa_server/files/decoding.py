"""A file's bytes as text, whatever saved it."""

import codecs
from pathlib import Path

from charset_normalizer import from_bytes

from msa_core.errors import InvalidArgument, NotFound

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_WESTERN = "cp1252"


def read_text(path: Path) -> str:
    """With Unix line ends."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise NotFound(f"there is no file {path}") from None
    except OSError as error:
        raise InvalidArgument(f"can't read {path}: {error.strerror}") from None
    text = _decode(data)
    if text is None or "\0" in text:
        raise InvalidArgument(f"{path} isn't text in any encoding that could be detected; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str | None:
    marked = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    if marked or b"\0" not in data:
        try:
            return data.decode(marked or "utf-8")
        except UnicodeDecodeError:
            if marked:
                return None
    # A few accents among ASCII fit many code pages equally well, and Windows' own is the likely one.
    if b"\0" not in data and sum(byte > 127 for byte in data) < len(data) / 10:
        guess = from_bytes(data, cp_isolation=[_WESTERN]).best()
        if guess is not None:
            return str(guess)
    guess = from_bytes(data).best()
    return None if guess is None else str(guess)
