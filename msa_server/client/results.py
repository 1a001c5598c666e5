"""What the client and the REST API return. The names are those of proto/msa/v1/api.proto, which documents them."""

from dataclasses import dataclass, field, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeAlias, TypeVar, get_args, get_origin, get_type_hints

from google.protobuf.message import Message

from msa_core.proto import api
from msa_server.messages import fields

Result = TypeVar("Result")


@dataclass(frozen=True)
class Document:
    """A text in a bank. Filters test its metadata, which the model never sees."""

    id: str
    text: str
    title: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    # When it was written, by default when it is stored, and when it is to be deleted. Both are ISO text.
    time: str | None = field(default=None, compare=False)
    expires: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Span:
    """A half-open range of a text's characters."""

    start: int
    end: int


@dataclass(frozen=True)
class Citation:
    """A passage that an answer rests on. `id`, `title` and `metadata` are its document's."""

    id: str
    number: int
    text: str
    title: str
    span: Span
    page: int | None
    metadata: dict[str, Any]
    slide: int | None
    sheet: str
    headings: list[str]
    time: str | None = field(default=None, compare=False, kw_only=True)


@dataclass(frozen=True)
class Source:
    """A sentence of the cited passage `number`. `span` is within its document."""

    number: int
    text: str
    span: Span


@dataclass(frozen=True)
class Claim:
    """A sentence of an answer, with the sentences that support it, or with what no passage holds of it."""

    text: str
    span: Span
    sources: list[Source]
    unsupported: list[str]


@dataclass(frozen=True)
class SearchHit(Citation):
    """A ranked passage."""

    score: float


@dataclass(frozen=True)
class SearchResult:
    """The best passages first."""

    hits: list[SearchHit]
    notices: list[str]
    missing_shards: list[int]


@dataclass(frozen=True)
class Hit:
    """A passage that a layer selected. `id` is its document's, with `explain`."""

    number: int
    score: float
    id: str


@dataclass(frozen=True)
class Selection:
    """What one router layer selected, best first."""

    layer: int
    hits: list[Hit]


@dataclass(frozen=True)
class RoundTimings:
    routing_seconds: float
    prefill_seconds: float
    decode_seconds: float


@dataclass(frozen=True)
class Round:
    """One pass of routing. With `explain`, an answer's rounds have timings."""

    selections: list[Selection]
    timings: RoundTimings | None


@dataclass(frozen=True)
class Candidate:
    """A passage's way through an adapted search. Ranks count from 1, and 0 is none."""

    number: int
    id: str
    routed_rank: int
    second_rank: int
    reranked_rank: int
    logit: float | None
    rank: int


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    injected_tokens: int
    cached_tokens: int
    moves: int
    reasoning_tokens: int


@dataclass(frozen=True)
class Timings:
    first_token_seconds: float
    prefill_seconds: float
    decode_seconds: float
    total_seconds: float
    queue_seconds: float
    routing_seconds: float
    handoff_bytes: int = 0
    handoff_seconds: float = 0.0
    handoff_overlapped_seconds: float = 0.0
    paused_seconds: float = 0.0
    held_up_seconds: float = 0.0


@dataclass(frozen=True)
class DailyUsage:
    """What one key has used of one bank on one day."""

    key: str
    bank: str
    day: str
    requests: int
    prompt_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class Alternative:
    id: int
    text: str
    logprob: float


@dataclass(frozen=True)
class ScoredToken:
    """A token, with what was asked for of it."""

    id: int
    text: str
    logprob: float | None
    top: list[Alternative]
    logits: list[float] = field(repr=False)
    hidden_state: list[float] = field(repr=False)


@dataclass(frozen=True)
class Choice:
    """One sample or beam."""

    text: str
    reasoning: str
    token_ids: list[int] = field(repr=False)
    finish_reason: Literal["stop", "length"]
    tokens: list[ScoredToken] = field(repr=False)
    cumulative_logprob: float | None
    score: float | None
    unsupported: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PromptScores:
    tokens: list[ScoredToken] = field(repr=False)
    loss: float | None


@dataclass(frozen=True)
class Answer:
    """Everything about one answered question. It prints as its text."""

    question: str
    text: str
    finish_reason: Literal["stop", "length", "no_answer", "max_rounds", "max_injected_tokens", "nothing_relevant"]
    citations: list[Citation]
    rounds: list[Round] = field(repr=False)
    transcript: str = field(repr=False)
    usage: Usage = field(repr=False)
    timings: Timings = field(repr=False)
    notices: list[str]
    missing_shards: list[int] = field(repr=False)
    choices: list[Choice] = field(repr=False)
    prompt: PromptScores | None = field(repr=False)
    reasoning: str = field(repr=False)
    refusal: str = field(default="", repr=False)
    finish_note: str = field(default="", repr=False)
    claims: list[Claim] = field(default_factory=list, repr=False)
    unsupported: list[str] = field(default_factory=list)
    relevance: float | None = field(default=None, repr=False)
    model_fingerprint: str = field(default="", repr=False)
    candidates: list[Candidate] = field(default_factory=list, repr=False)
    remembered: list[str] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Text:
    """More of an answer. With several choices, `choice` says whose."""

    text: str
    choice: int = 0
    tokens: list[ScoredToken] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Reasoning:
    """More of what the model thinks before it answers."""

    text: str
    choice: int = 0


@dataclass(frozen=True)
class Notice:
    """Something a person should know, such as that the bank is still loading."""

    text: str


Event: TypeAlias = Notice | Round | Citation | Reasoning | Text | Claim | Answer


@dataclass(frozen=True)
class Conflict:
    """A document that wasn't stored, because another source holds its made-up id."""

    id: str
    held_by: str


@dataclass(frozen=True)
class Added:
    """What became of some documents. `problems` and `skipped` are of files and rows that gave none."""

    added: int
    replaced: int
    unchanged: int
    conflicts: list[Conflict]
    version: int
    problems: list[str]
    skipped: list[str]
    # The ids of rows that their tables no longer have.
    deleted: list[str] = field(default_factory=list)
    # What was left out of the files that were read, and which files were passed over.
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Progress:
    stage: str
    done_tokens: int
    total_tokens: int


@dataclass(frozen=True)
class Bank:
    """A bank's settings and state."""

    name: str
    uuid: str
    settings: dict[str, Any]
    documents: int
    passages: int
    pending_passages: int
    failed_passages: int
    version: int
    visible_version: int
    progress: Progress | None
    problem: str
    model: str
    needs_reindex: bool


@dataclass(frozen=True)
class Node:
    role: str
    address: str
    pid: int
    healthy: bool
    problem: str
    device: str
    kv_blocks_in_use: int
    kv_blocks_total: int
    requests_running: int
    requests_waiting: int
    shard: int | None
    chunks: int
    stats: dict[str, Any] = field(repr=False)
    arithmetic: str = ""
    kv_transport: str = ""
    load_tokens: int = 0
    kv_tokens_total: int = 0
    model: str = ""


@dataclass(frozen=True)
class Shard:
    shard: int
    state: Literal["joining", "active", "draining", "drained"]
    chunks: int
    healthy_replicas: int


@dataclass(frozen=True)
class Status:
    """`nodes` and `shards` are empty for a key without admin on every bank."""

    ready: bool
    model: str
    nodes: list[Node]
    banks: list[Bank]
    shards: list[Shard]
    adapters: list[str]
    warnings: list[str] = field(default_factory=list)
    next_model: str = ""


def result_of(kind: type[Result], message: Message, **more: object) -> Result:
    result: Result = _typed(kind, fields(message) | more)
    return result


def event_of(response: api.AskResponse) -> Event | None:
    """None for a kind that a later release has added."""
    match response.WhichOneof("event"):
        case "text":
            return Text(response.text, response.choice, [result_of(ScoredToken, token) for token in response.tokens])
        case "reasoning":
            return Reasoning(response.reasoning, response.choice)
        case "notice":
            return Notice(response.notice)
        case "round":
            return result_of(Round, response.round)
        case "citation":
            return result_of(Citation, response.citation)
        case "claim":
            return result_of(Claim, response.claim)
        case "answer":
            return result_of(Answer, response.answer)
    return None


def _typed(hint: Any, value: Any) -> Any:
    origin = get_origin(hint)
    if value is None:
        return {} if origin is dict else None
    if origin is list:
        return [_typed(get_args(hint)[0], item) for item in value]
    if origin is UnionType:
        return _typed(get_args(hint)[0], value)
    if isinstance(hint, type) and is_dataclass(hint):
        return hint(**{name: _typed(kind, value[name]) for name, kind in _hints(hint).items()})
    return value


_hints = cache(get_type_hints)
