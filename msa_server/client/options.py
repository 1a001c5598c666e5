"""What a caller can set, and the requests that it makes. The REST API's bodies are these too."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NotRequired

from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct
from typing_extensions import TypedDict  # pydantic can't read Python 3.11's own.

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api
from msa_server.client.results import Document
from msa_server.metadata import struct_of

_ROLES = {"user": api.ROLE_USER, "assistant": api.ROLE_ASSISTANT}


class Turn(TypedDict):
    """An earlier message of a conversation."""

    role: Literal["user", "assistant"]
    content: str


class Said(TypedDict):
    """A turn to remember. One without a role is a note. `time` is a datetime, or ISO text; without a zone it is UTC."""

    content: str
    role: NotRequired[Literal["user", "assistant"]]
    name: NotRequired[str]
    time: NotRequired[datetime | str]


class SearchOptions(TypedDict, total=False):
    filter: Mapping[str, Any] | None
    allow_partial: bool
    rerank: bool | None
    max_rounds: int | None
    cache_salt: str | None
    user: str | None
    half_life: float | None


class AskOptions(SearchOptions, total=False):
    """`top_k` counts the passages that routing selects, and `sample_top_k` the tokens to sample from."""

    system: str
    history: Sequence[Turn]
    max_tokens: int | None
    max_round_tokens: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    temperature: float | None
    top_p: float | None
    sample_top_k: int | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    min_tokens: int | None
    choices: int | None
    beams: int | None
    length_penalty: float | None
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    thinking_budget: int | None
    adapter: str | None
    logprobs: int | None
    prompt_logprobs: int | None
    colocate: bool
    logits: bool
    hidden_states: bool
    prompt_hidden_states: bool
    prediction: str | None
    no_speculation: bool
    top_k: int | None
    select: Sequence[int] | None
    min_relevance: float | None
    highlight: bool | None
    max_injected_tokens: int | None
    session: str | None
    session_seconds: float | None
    priority: int
    explain: bool
    remember: bool
    ttl: float | None


class BankOptions(TypedDict, total=False):
    """How a bank is encoded. All but the first two are for adapted checkpoints."""

    passage_tokens: int
    cosine: bool
    encoder: str
    reranker: str
    english_reranker: str


@contextlib.contextmanager
def fitting(what: str) -> Iterator[None]:
    """Around the making of a message: protobuf refuses a wrong type, a huge number and half a surrogate pair."""
    try:
        yield
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidArgument(f"{what} has a bad value: {quoted(str(error), 200)}") from None


def ask_request(question: str, bank: str, options: AskOptions) -> api.AskRequest:
    _require_known(options, AskOptions)
    if options.get("ttl") is not None and not options.get("remember"):
        raise InvalidArgument("a ttl is for the turns that are kept, so it needs `remember`")
    stop, select = options.get("stop"), options.get("select")
    given: dict[str, Any] = dict(options)
    sampling = {"top_k": options.get("sample_top_k"), "greedy": options.get("temperature") == 0}
    with fitting("the request"):
        return api.AskRequest(
            question=question,
            bank=bank,
            sampling=api.Sampling(**_named_in(api.Sampling, given | sampling)),
            decoding=api.Decoding(**_named_in(api.Decoding, given | {"json_schema": _schema(options)})),
            stopping=api.Stopping(
                max_tokens=options.get("max_tokens"),
                max_round_tokens=options.get("max_round_tokens"),
                min_tokens=options.get("min_tokens"),
                stop=[stop] if isinstance(stop, str) else stop,
                ignore_eos=options.get("ignore_eos", False),
            ),
            routing=api.Routing(
                top_k=options.get("top_k"),
                selections=None if select is None else api.Selections(numbers=select),
                allow_partial=options.get("allow_partial", False),
                rerank=options.get("rerank"),
                min_relevance=options.get("min_relevance"),
                highlight=options.get("highlight"),
                half_life_seconds=options.get("half_life"),
            ),
            max_rounds=options.get("max_rounds"),
            max_injected_tokens=options.get("max_injected_tokens"),
            filter=struct_option(options.get("filter"), "a filter"),
            system=options.get("system"),
            history=[_turn(turn) for turn in options.get("history", ())],
            session=api.Session(id=options.get("session"), ttl_seconds=options.get("session_seconds")),
            priority=options.get("priority"),
            explain=options.get("explain", False),
            user=options.get("user"),
            remember=api.Keeping(ttl_seconds=options.get("ttl")) if options.get("remember") else None,
            cache_salt=options.get("cache_salt"),
        )


def search_request(question: str, bank: str, limit: int, options: SearchOptions) -> api.SearchRequest:
    _require_known(options, SearchOptions)
    with fitting("the request"):
        routing = api.Routing(
            allow_partial=options.get("allow_partial", False),
            rerank=options.get("rerank"),
            half_life_seconds=options.get("half_life"),
        )
        filter = struct_option(options.get("filter"), "a filter")
        return api.SearchRequest(
            question=question,
            bank=bank,
            limit=limit,
            routing=routing,
            filter=filter,
            max_rounds=options.get("max_rounds"),
            cache_salt=options.get("cache_salt"),
            user=options.get("user"),
        )


def bank_settings(options: BankOptions) -> api.BankSettings:
    _require_known(options, BankOptions)
    with fitting("a bank's setting"):
        return api.BankSettings(**options)


def document_message(document: Document) -> api.Document:
    if not isinstance(document, Document):
        raise InvalidArgument(f"a document is a Document, not a {type(document).__name__}; or give a dict of id: text")
    with fitting(f"the document {quoted(str(document.id))}"):
        if document.text is None:  # protobuf would take it for "".
            raise TypeError("its text is None")
        metadata = struct_option(document.metadata, "metadata")
        return api.Document(
            id=document.id,
            text=document.text,
            title=document.title,
            metadata=metadata,
            time=_moment(document.time),
            expires=_moment(document.expires),
        )


def turn_to_remember(said: str | Said) -> api.Turn:
    turn = Said(content=said) if isinstance(said, str) else said
    if not isinstance(turn, Mapping) or "content" not in turn or turn.get("role", "user") not in _ROLES:
        raise InvalidArgument('a memory is a text, or {"content": text} with any of "role", "name" and "time"')
    role = _ROLES.get(turn.get("role", ""))
    return api.Turn(role=role, text=turn["content"], name=turn.get("name"), time=_moment(turn.get("time")))


def _moment(given: datetime | str | None) -> datetime | None:
    moment = datetime.fromisoformat(given) if isinstance(given, str) else given
    return moment.replace(tzinfo=moment.tzinfo or UTC) if moment else None


def _named_in(kind: type[Message], options: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: options.get(field.name) for field in kind.DESCRIPTOR.fields}


def _schema(options: AskOptions) -> str | None:
    if (schema := options.get("json_schema")) is not None and options.get("regex") is not None:
        raise InvalidArgument("give a json_schema or a regex, not both")
    return schema if schema is None or isinstance(schema, str) else json.dumps(schema, allow_nan=False)


def struct_option(values: object, what: str) -> Struct | None:
    if values is not None and not isinstance(values, Mapping):
        raise InvalidArgument(f"{what} is a dict, not a {type(values).__name__}")
    return struct_of(values) if values else None


def _turn(turn: Turn) -> api.Turn:
    if not isinstance(turn, Mapping) or turn.get("role") not in _ROLES or "content" not in turn:
        raise InvalidArgument('each turn of `history` is {"role": "user" or "assistant", "content": text}')
    return api.Turn(role=_ROLES[turn["role"]], text=turn["content"])


def _require_known(options: Mapping[str, object], kind: type) -> None:
    if unknown := options.keys() - kind.__annotations__.keys():
        raise TypeError(f"there is no option {min(unknown)!r}; the options are {', '.join(kind.__annotations__)}")
