"""Bounds on what a caller may send. docs/api.md lists them."""

from msa_core.errors import InvalidArgument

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
