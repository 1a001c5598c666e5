"""Bounds on what a caller may send. docs/api.md lists them."""

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api

PROMPT_CHARACTERS = 2_000_000
DOCUMENT_BYTES = 32 << 20
NAME_CHARACTERS = 1024
STOP_STRINGS = 64
SPANS = 64
TOP_K = 1024
SEARCH_HITS = 1024
CONCURRENCY = 256
ROUNDS = 256
TOKENS = 1 << 24


def require_between(name: str, value: int, low: int, high: int) -> int:
    if not low <= value <= high:
        raise InvalidArgument(f"{name} must be between {low} and {high}, not {value}")
    return value


def require_short(name: str, text: str, limit: int) -> None:
    if len(text) > limit:
        raise InvalidArgument(f"{name} is too long: it has {len(text)} characters, and the limit is {limit}")


def require_document(document: api.Document) -> None:
    name = quoted(document.id)
    if not document.id:
        raise InvalidArgument(f"a document has no id; its text begins {quoted(document.text, 40)}")
    require_short(f"the id {name}", document.id, NAME_CHARACTERS)
    require_short(f"the title of {name}", document.title, NAME_CHARACTERS)
    if (size := document.ByteSize()) > DOCUMENT_BYTES:
        raise InvalidArgument(f"the document {name} has {size} bytes; the limit is {DOCUMENT_BYTES}")
    starts = list(document.page_starts)
    if starts and (starts[0] or starts != sorted(starts) or starts[-1] > len(document.text)):
        raise InvalidArgument(f"the page_starts of {name} must rise from 0 and stay within its text")
