"""Bounds on what a caller may send. docs/api.md lists them."""

from google.protobuf.struct_pb2 import Struct

from msa_core.errors import InvalidArgument, TooLong, quoted
from msa_core.proto import api
from msa_server.metadata import leaves, plain

PROMPT_CHARACTERS = 2_000_000
DOCUMENT_BYTES = 32 << 20
UPLOAD_BYTES = 1 << 30
NAME_CHARACTERS = 1024
# These three keep a row within what PostgreSQL can index.
ID_BYTES = 2048
KEY_CHARACTERS = 128
FILTER_VALUE_CHARACTERS = 500
METADATA_BYTES = 64 << 10
METADATA_VALUES = 1024
FILTER_TESTS = 128
FILTER_VALUES = 10_000
REPLICAS = 64
BATCH = 100_000
GRANTS = 1024
STOP_TOKENS = 1024
SOURCE_CHARACTERS = 8192
LISTED_FILES = 1000
PAGE_DOCUMENTS = 1000
# Of a bank or a key.
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
# A compressed file may hold this much, or this many times its own size.
UNPACKED_BYTES = 256 << 20
UNPACKED_RATIO = 200
# In place of UNPACKED_BYTES for the markup in a zip, which takes ten times its size once parsed.
UNPACKED_MARKUP_BYTES = 32 << 20
# Files within files, such as an attachment of a forwarded message.
NESTED_FILES = 4
TURNS = 1024
PRIORITY = 100
SESSION_SECONDS = 86_400
OVERLAP_SECONDS = 365 * 86_400
PROMPTS = 256
IMAGES = 16
IMAGES_BYTES = 32 << 20
TOOLS = 512
TOOLS_BYTES = 1 << 20
TOOL_NAME_PATTERN = r"[A-Za-z0-9._-]{1,128}"
USER_CHARACTERS = 256
# To embed or rerank in one call.
TEXTS = 2048
RERANKED_QUESTION_CHARACTERS = 4000
TTL_SECONDS = 100 * 365 * 86_400
# The end of the year 9999.
LATEST_SECONDS = 253_402_300_799
STOP_STRINGS = 64
SPANS = 64
TOP_K = 1024
SEARCH_HITS = 1024
CONCURRENCY = 256
ROUNDS = 256
TOKENS = 1 << 24
CHOICES = 64
BIASED_TOKENS = 1024
CONSTRAINT_CHARACTERS = 100_000
# Of the log-probabilities, logits and hidden states in one response.
SCORES_BYTES = 48 << 20


def require_between(name: str, value: int, low: int, high: int) -> int:
    if not low <= value <= high:
        raise InvalidArgument(f"{name} must be between {low} and {high}, not {value}")
    return value


def require_short(name: str, text: str, limit: int) -> None:
    if len(text) > limit:
        raise InvalidArgument(f"{name} is too long: it has {len(text)} characters, and the limit is {limit}")


def require_short_prompt(name: str, text: str) -> None:
    if len(text) > PROMPT_CHARACTERS:
        raise TooLong(f"{name} is too long: it has {len(text)} characters, and the limit is {PROMPT_CHARACTERS}")


def require_ttl(seconds: float) -> float:
    if not 0 < seconds <= TTL_SECONDS:
        raise InvalidArgument(f"a time to live must be above 0 s and at most 100 years, not {seconds:g} s")
    return seconds


def require_document(document: api.Document) -> None:
    name = quoted(document.id)
    if not document.id:
        raise InvalidArgument(f"a document has no id; its text begins {quoted(document.text, 40)}")
    require_short(f"the id {name}", document.id, NAME_CHARACTERS)
    if (size := len(document.id.encode())) > ID_BYTES:
        raise InvalidArgument(f"the id {name} has {size} bytes; the limit is {ID_BYTES}")
    if document.metadata.fields:
        _require_metadata(document.metadata, name)
    require_short(f"the source of {name}", document.source, SOURCE_CHARACTERS)
    require_short(f"the file of {name}", document.origin.file, SOURCE_CHARACTERS)
    require_short(f"the title of {name}", document.title, NAME_CHARACTERS)
    require_short(f"the sheet of {name}", document.sheet, NAME_CHARACTERS)
    if (size := document.ByteSize()) > DOCUMENT_BYTES:
        raise InvalidArgument(f"the document {name} has {size} bytes; the limit is {DOCUMENT_BYTES}")
    for moment in (document.time, document.expires):
        require_between(f"a time of {name}, in seconds since 1970,", moment.seconds, 0, LATEST_SECONDS - 1)
        require_between(f"the nanoseconds of a time of {name}", moment.nanos, 0, 10**9 - 1)
    starts = list(document.page_starts)
    if starts and (starts[0] or starts != sorted(starts) or starts[-1] > len(document.text)):
        raise InvalidArgument(f"the page_starts of {name} must rise from 0 and stay within its text")


def _require_metadata(metadata: Struct, name: str) -> None:
    require_between(f"the bytes of the metadata of {name}", metadata.ByteSize(), 0, METADATA_BYTES)
    keys = [key for key, _ in leaves(plain(metadata))]
    require_between(f"the number of values in the metadata of {name}", len(keys), 0, METADATA_VALUES)
    for key in keys:
        require_short(f"the metadata key {quoted(key)} of {name}", key, KEY_CHARACTERS)


def require_unpacked(name: str, size: int, packed: int, least_limit: int = UNPACKED_BYTES) -> None:
    if size > (limit := max(least_limit, UNPACKED_RATIO * packed)):
        raise InvalidArgument(
            f"{name} unpacks to more than {limit} bytes, from {packed}; if it is genuine, unpack it first"
        )
