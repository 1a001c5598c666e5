"""A file's bytes as text, whatever saved it."""

import codecs
import logging
from pathlib import Path

from charset_normalizer import from_bytes

from msa_core.errors import InvalidArgument, NotFound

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


def read_text(path: Path) -> str:
    """With Unix line ends."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise NotFound(f"there is no file {path}") from None
    except OSError as error:
        raise InvalidArgument(f"can't read {path}: {error.strerror}") from None
    text = _declared(data)
    if text is None and (guess := _guess(data)):
        log.warning("%s isn't UTF-8, and was read as %s", path, guess)
        text = data.decode(guess)
    if text is None or "\0" in text:
        raise InvalidArgument(f"{path} isn't text in any encoding that could be detected; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _declared(data: bytes) -> str | None:
    """By its byte order mark, or else as UTF-8, which other encodings are almost never valid as."""
    marked = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    try:
        return data.decode(marked or "utf-8") if marked or b"\0" not in data else None
    except UnicodeDecodeError:
        return None


def _guess(data: bytes) -> str | None:
    if data.startswith(tuple(mark for mark, _ in _MARKS)):
        return None  # It is damaged, not in another encoding.
    # Accents among ASCII fit many code pages equally well, and Windows' Western one is the likely one.
    mostly_ascii = b"\0" not in data and len(data.translate(None, bytes(range(128)))) < len(data) / 4
    western = from_bytes(data, cp_isolation=[_WESTERN]).best() if mostly_ascii else None
    match = western or from_bytes(data).best()
    return match.encoding if match else None
