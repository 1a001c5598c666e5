"""Reads the inference calls' requests into checked values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from google.protobuf.message import Message

from msa_core.checkpoint import Checkpoint
from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_core.routing import Reductions
from msa_core.sampling.params import Penalties, Sampling
from msa_server import limits
from msa_server.gateway.answering.modes import Modes
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.raw import RawPrompt
from msa_server.gateway.answering.routing import AskedRouting, GivenSelections
from msa_server.gateway.answering.view import Scope
from msa_server.gateway.nodes.requests import Report, Session
from msa_server.gateway.text.constraints import Constraint
from msa_server.gateway.text.tokenizer import Turn
from msa_server.metadata import plain

_ROLES = {api.ROLE_USER: "user", api.ROLE_ASSISTANT: "assistant"}
_DEFAULT_MAX_TOKENS = 512
_DEFAULT_SESSION_SECONDS = 600


def read_question(request: api.AskRequest) -> Question:
    return Question(
        request.question,
        max_rounds=_optional(request, "max_rounds", Question.max_rounds),
        max_injected_tokens=_optional(request, "max_injected_tokens", Question.max_injected_tokens),
        system=request.system,
        history=_read_turns(request.history),
    )


def read_raw_prompt(request: api.GenerateRequest, checkpoint: Checkpoint) -> RawPrompt:
    content: str | list[int] | Question
    if request.HasField("token_ids"):
        checkpoint.require_positions(len(request.token_ids.ids))
        content = list(request.token_ids.ids)
    elif request.HasField("chat"):
        if request.HasField("memory"):
            raise InvalidArgument("a chat can't have `memory`; Ask takes a conversation and answers from a bank")
        content = Question(request.chat.message, system=request.chat.system, history=_read_turns(request.chat.history))
    else:
        limits.require_short("the prompt", request.text, limits.PROMPT_CHARACTERS)
        content = request.text
    limits.require_between("the number of routing spans", len(request.memory.spans), 0, limits.SPANS)
    spans = [(span.start, span.end) for span in request.memory.spans]
    return RawPrompt(content, request.parse_control_tokens, spans)


def read_scope(request: api.AskRequest | api.SearchRequest | api.Memory, cache_salt: str) -> Scope:
    routing = request.routing
    selections = None
    if routing.HasField("selections"):
        by_layer = {layer: given.numbers for layer, given in routing.selections.layers.items()}
        selections = GivenSelections(routing.selections.numbers, by_layer)
    asked = AskedRouting(
        top_k=_optional(routing, "top_k"),
        reductions=Reductions.methods_in(routing.reductions),
        selections=selections,
        allow_partial=routing.allow_partial,
        rerank=_optional(routing, "rerank"),
        min_relevance=_optional(routing, "min_relevance"),
        highlight=_optional(routing, "highlight"),
    )
    return Scope(request.bank, asked, plain(request.filter), cache_salt)


def read_modes(request: api.AskRequest | api.GenerateRequest, checkpoint: Checkpoint) -> Modes:
    decoding = request.decoding
    stopping = request.stopping
    limits.require_between("the size of logit_bias", len(request.sampling.logit_bias), 0, limits.BIASED_TOKENS)
    default_max_tokens = max(_DEFAULT_MAX_TOKENS, stopping.min_tokens) + decoding.thinking_budget
    constraint_kind = decoding.WhichOneof("constraint")
    return Modes(
        sampling=_read_sampling(request.sampling, decoding),
        penalties=Penalties.from_proto(request.sampling, checkpoint.vocabulary),
        max_tokens=_optional(stopping, "max_tokens", min(default_max_tokens, limits.TOKENS)),
        max_round_tokens=_optional(stopping, "max_round_tokens"),
        min_tokens=stopping.min_tokens,
        stop_strings=stopping.stop,
        stop_token_ids=stopping.stop_token_ids,
        ignore_eos=stopping.ignore_eos,
        choices=_optional(decoding, "choices"),
        beams=decoding.beams,
        length_penalty=_optional(decoding, "length_penalty"),
        constraint=Constraint(constraint_kind, getattr(decoding, constraint_kind)) if constraint_kind else None,
        thinking_budget=_optional(decoding, "thinking_budget"),
        report=Report(_optional(decoding, "logprobs"), decoding.logits, decoding.hidden_states),
        prompt_logprobs=_optional(decoding, "prompt_logprobs"),
        adapter=decoding.adapter,
        colocate=decoding.colocate,
        priority=request.priority,
        session=_read_session(request.session),
        cache_salt=request.cache_salt,
    )


def session_name(id: str) -> str:
    """A caller's session as the nodes name it. To them, cached system prompts are sessions too."""
    if not id:
        raise InvalidArgument("a session needs an id")
    limits.require_short("a session's id", id, limits.NAME_CHARACTERS)
    return f"caller:{id}"


def _read_session(session: api.Session) -> Session | None:
    if not session.id and not session.HasField("ttl_seconds"):
        return None
    seconds = _optional(session, "ttl_seconds", _DEFAULT_SESSION_SECONDS)
    if not 0 < seconds <= limits.SESSION_SECONDS:
        raise InvalidArgument(
            f"a session's time limit must be above 0 and at most {limits.SESSION_SECONDS} s, not {seconds:g}"
        )
    return Session(session_name(session.id), seconds)


def _read_sampling(message: api.Sampling, decoding: api.Decoding) -> Sampling:
    sampling = Sampling.from_proto(message)
    # Greedy choices would all be alike, so several are sampled unless the caller insists.
    if decoding.choices > 1 and not (decoding.beams or sampling.temperature or message.greedy):
        return replace(sampling, temperature=1.0)
    return sampling


def _read_turns(history: Sequence[api.Turn]) -> tuple[Turn, ...]:
    if any(turn.role not in _ROLES for turn in history):
        raise InvalidArgument("each earlier turn needs a role: user or assistant")
    return tuple(Turn(_ROLES[turn.role], turn.text) for turn in history)


def _optional(message: Message, field: str, default: object = None) -> Any:
    return getattr(message, field) if message.HasField(field) else default
