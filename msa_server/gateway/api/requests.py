"""Reads the inference calls' requests into checked values."""

from dataclasses import replace
from typing import Any

from google.protobuf.message import Message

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
from msa_server.gateway.api.conversations import Offer, read_conversation
from msa_server.gateway.changing.traffic import Wish
from msa_server.gateway.nodes.requests import Report, Session, Speculation
from msa_server.gateway.text.constraints import Constraint
from msa_server.gateway.text.model import ServedModel
from msa_server.metadata import plain

# A prediction is only a hint, so more is left unread.
_PREDICTED_CHARACTERS = 32_000
_DEFAULT_MAX_TOKENS = 512
_DEFAULT_SESSION_SECONDS = 600


def read_question(request: api.AskRequest, model: ServedModel, offer: Offer) -> Question:
    return Question(
        request.question,
        max_rounds=_optional(request, "max_rounds", Question.max_rounds),
        max_injected_tokens=_optional(request, "max_injected_tokens", Question.max_injected_tokens),
        conversation=read_conversation(request, model, offer),
    )


def read_raw_prompt(request: api.GenerateRequest, model: ServedModel, offer: Offer) -> RawPrompt:
    checkpoint = model.checkpoint
    truncation = _optional(request, "truncate_prompt_tokens")
    if truncation is not None and truncation != -1:
        limits.require_between("truncate_prompt_tokens, unless it is -1,", truncation, 1, checkpoint.max_positions)
    content: str | list[int] | Question
    if request.HasField("token_ids"):
        token_ids = request.token_ids.ids
        if truncation is None:
            checkpoint.require_positions(len(token_ids))
        content = list(token_ids[-checkpoint.max_positions :])
    elif request.HasField("chat") and request.HasField("memory"):
        raise InvalidArgument("a chat can't have `memory`; Ask takes a conversation and answers from a bank")
    else:
        content = _read_text(request, model, offer)
    limits.require_between("the number of routing spans", len(request.memory.spans), 0, limits.SPANS)
    spans = [(span.start, span.end) for span in request.memory.spans]
    return RawPrompt(content, request.parse_control_tokens, spans, truncation)


def read_text_to_tokenize(request: api.TokenizeRequest, model: ServedModel, offer: Offer) -> RawPrompt:
    return RawPrompt(_read_text(request, model, offer), request.parse_control_tokens, bare=request.bare)


def read_wish(request: api.AskRequest | api.SearchRequest | api.GenerateRequest) -> Wish:
    if isinstance(request, api.SearchRequest):
        return Wish(request.bank, may_be_new=bool(request.user))
    is_raw = isinstance(request, api.GenerateRequest)
    memory = request.memory if isinstance(request, api.GenerateRequest) else request
    stopping = request.stopping
    names_tokens = stopping.stop_token_ids or stopping.stop_sequences or request.sampling.logit_bias
    return Wish(
        bank=None if is_raw and not request.HasField("memory") else memory.bank,
        session=request.session.id,
        adapter=request.decoding.adapter,
        names_tokens=bool(names_tokens or (is_raw and request.HasField("token_ids"))),
        names_passages=memory.routing.HasField("selections"),
        may_be_new=isinstance(request, api.AskRequest) and bool(request.user),
    )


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
        half_life_seconds=_optional(routing, "half_life_seconds"),
    )
    user = "" if isinstance(request, api.Memory) else request.user
    limits.require_short("the user", user, limits.USER_CHARACTERS)
    return Scope(request.bank, asked, plain(request.filter), cache_salt, user)


def read_modes(request: api.AskRequest | api.GenerateRequest, model: ServedModel, offer: Offer) -> Modes:
    decoding = request.decoding
    stopping = request.stopping
    limits.require_between("the size of logit_bias", len(request.sampling.logit_bias), 0, limits.BIASED_TOKENS)
    default_max_tokens = max(_DEFAULT_MAX_TOKENS, stopping.min_tokens) + decoding.thinking_budget
    stop_strings, stop_token_ids = _read_stops(stopping, model)
    prediction = decoding.prediction[:_PREDICTED_CHARACTERS]
    constraint_kind = decoding.WhichOneof("constraint")
    return Modes(
        sampling=_read_sampling(request.sampling, decoding),
        penalties=Penalties.from_proto(request.sampling, model.checkpoint.vocabulary),
        max_tokens=_optional(stopping, "max_tokens", min(default_max_tokens, limits.TOKENS)),
        max_round_tokens=_optional(stopping, "max_round_tokens"),
        min_tokens=stopping.min_tokens,
        stop_strings=stop_strings,
        stop_token_ids=stop_token_ids,
        ignore_eos=stopping.ignore_eos,
        choices=_optional(decoding, "choices"),
        beams=decoding.beams,
        length_penalty=_optional(decoding, "length_penalty"),
        constraint=Constraint(constraint_kind, getattr(decoding, constraint_kind)) if constraint_kind else None,
        thinking_budget=_optional(decoding, "thinking_budget"),
        report=Report(_optional(decoding, "logprobs"), decoding.logits, decoding.hidden_states),
        prompt_logprobs=_optional(decoding, "prompt_logprobs", 0 if decoding.prompt_hidden_states else None),
        prompt_hidden_states=decoding.prompt_hidden_states,
        speculation=Speculation(decoding.no_speculation, model.tokenizer.ids(prediction) if prediction else ()),
        adapter=decoding.adapter,
        colocate=decoding.colocate,
        priority=request.priority,
        session=_read_session(request.session),
        cache_salt=request.cache_salt,
        tool_use=offer.use,
        # Calls are found by their control tokens.
        skip_special_tokens=decoding.skip_special_tokens and not offer.use,
        show_retrieval=decoding.show_retrieval,
    )


def session_name(id: str) -> str:
    """A caller's session as the nodes name it. To them, cached system prompts are sessions too."""
    if not id:
        raise InvalidArgument("a session needs an id")
    limits.require_short("a session's id", id, limits.NAME_CHARACTERS)
    return f"caller:{id}"


def _read_text(request: api.GenerateRequest | api.TokenizeRequest, model: ServedModel, offer: Offer) -> str | Question:
    if request.HasField("chat"):
        return Question(request.chat.message, conversation=read_conversation(request.chat, model, offer))
    limits.require_short_prompt("the prompt", request.text)
    return request.text


def _read_stops(stopping: api.Stopping, model: ServedModel) -> tuple[list[str], list[int]]:
    """The strings, and the single tokens."""
    strings, token_ids = list(stopping.stop), list(stopping.stop_token_ids)
    limits.require_between("the number of stop sequences", len(stopping.stop_sequences), 0, limits.STOP_TOKENS)
    for sequence in stopping.stop_sequences:
        limits.require_between("the length of a stop sequence", len(sequence.ids), 1, limits.STOP_TOKENS)
        model.checkpoint.require_tokens(sequence.ids)
        if len(sequence.ids) == 1:
            token_ids += sequence.ids
        else:
            strings.append(model.tokenizer.decode(list(sequence.ids)))
    return strings, token_ids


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


def _optional(message: Message, field: str, default: object = None) -> Any:
    return getattr(message, field) if message.HasField(field) else default
