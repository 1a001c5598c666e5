"""Our events as the pieces of an OpenAI reply: more of a choice, the end of a choice, and the end of all."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_core.runtime.tasks import merged
from msa_server.client.results import Citation, Claim, result_of
from msa_server.http.openai import sources

# Any other is "length".
_FINISH_REASONS = {
    api.FINISH_REASON_STOP: "stop",
    api.FINISH_REASON_NO_ANSWER: "stop",
    api.FINISH_REASON_NOTHING_RELEVANT: "stop",
    api.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
_PROMPTS_AT_ONCE = 16


@dataclass(frozen=True)
class Piece:
    """More of one choice. Its last piece has a `finish_reason` and what follows that here, and no text."""

    # Of the whole reply so far.
    usage: api.Usage
    choice: int = 0
    text: str = ""
    reasoning: str = ""
    tokens: Sequence[api.ScoredToken] = ()
    # Parts of tool calls.
    calls: Sequence[api.ToolCall] = ()
    finish_reason: str | None = None
    stop_string: str = ""
    refusal: str = ""
    prompt: api.PromptScores = field(default_factory=api.PromptScores)
    # The reply's fields of our own.
    extra: dict[str, Any] = field(default_factory=dict)


Pieces: TypeAlias = Stream[Piece]


async def answered(responses: Stream[api.AskResponse]) -> Pieces:
    async with aclosing(responses):
        async for response in responses:
            if response.WhichOneof("event") in ("text", "reasoning"):
                yield Piece(response.usage, response.choice, response.text, response.reasoning, response.tokens)
            elif response.HasField("call"):
                yield Piece(response.usage, response.choice, calls=[response.call])
            elif response.HasField("answer"):
                answer = response.answer
                has_own_word = answer.finish_reason == api.FINISH_REASON_LENGTH
                extra = {
                    "citations": [result_of(Citation, cited) for cited in answer.citations],
                    "notices": [*answer.notices, *filter(None, ["" if has_own_word else answer.finish_note])],
                    "claims": [result_of(Claim, claim) for claim in answer.claims],
                    "unsupported": list(answer.unsupported),
                    **({"remembered": list(answer.remembered)} if answer.remembered else {}),
                }
                for ending in _endings(answer, extra):
                    yield replace(ending, refusal=answer.refusal)


async def generated(responses: Stream[api.GenerateResponse], given_notices: Sequence[str] = ()) -> Pieces:
    notices = list(given_notices)
    async with aclosing(responses):
        async for response in responses:
            if (delta := response.delta).text or delta.reasoning or delta.tokens:
                yield Piece(response.usage, delta.choice, delta.text, delta.reasoning, delta.tokens)
            elif delta.HasField("call"):
                yield Piece(response.usage, delta.choice, calls=[delta.call])
            elif response.notice:
                notices.append(response.notice)
            elif response.HasField("completion"):
                for ending in _endings(response.completion, {"citations": [], "notices": notices}):
                    yield ending


async def with_sources(pieces: Pieces) -> Pieces:
    async with aclosing(pieces):
        async for piece in pieces:
            if piece.finish_reason in ("stop", "length") and (text := sources.listed(piece.extra["citations"])):
                yield Piece(piece.usage, piece.choice, text)
            yield piece


def whole(pieces: Sequence[Piece]) -> Piece:
    """One choice's pieces as one."""
    *parts, end = pieces
    calls: dict[int, api.ToolCall] = {}
    for part in (call for piece in parts for call in piece.calls):
        calls.setdefault(part.index, api.ToolCall(id=part.id, name=part.name)).arguments += part.arguments
    return replace(
        end,
        text=end.prompt.text + "".join(part.text for part in parts),
        reasoning="".join(part.reasoning for part in parts),
        tokens=[*end.prompt.tokens, *(token for part in parts for token in part.tokens)],
        calls=list(calls.values()),
    )


def side_by_side(prompts: Sequence[Pieces], choices: int) -> Pieces:
    """The replies to several prompts as one, each of which has so many choices."""
    slots = asyncio.Semaphore(_PROMPTS_AT_ONCE)
    latest = [api.Usage()] * len(prompts)
    total = dict.fromkeys(("prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens"), 0)

    async def renumbered(index: int, pieces: Pieces) -> Pieces:
        async with slots, aclosing(pieces):
            async for piece in pieces:
                for name in total:
                    total[name] += getattr(piece.usage, name) - getattr(latest[index], name)
                latest[index] = piece.usage
                yield replace(piece, choice=index * choices + piece.choice, usage=api.Usage(**total))

    return prompts[0] if len(prompts) == 1 else merged(map(renumbered, range(len(prompts)), prompts))


def _endings(result: api.Answer | api.Completion, extra: dict[str, Any]) -> Iterator[Piece]:
    extra = extra | {"missing_shards": list(result.missing_shards), "system_fingerprint": result.model_fingerprint}
    reasons = [choice.finish_reason for choice in result.choices] or [result.finish_reason]
    for index, reason in enumerate(reasons):
        ending = Piece(result.usage, index, stop_string=result.stop_string, prompt=result.prompt, extra=extra)
        yield replace(ending, finish_reason=_FINISH_REASONS.get(reason, "length"))
