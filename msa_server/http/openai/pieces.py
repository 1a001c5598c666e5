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

_ENDED = (api.FINISH_REASON_STOP, api.FINISH_REASON_NO_ANSWER, api.FINISH_REASON_NOTHING_RELEVANT)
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
    finish_reason: str | None = None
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
            elif response.HasField("answer"):
                answer = response.answer
                has_own_word = answer.finish_reason == api.FINISH_REASON_LENGTH
                extra = {
                    "citations": [result_of(Citation, cited) for cited in answer.citations],
                    "notices": [*answer.notices, *filter(None, ["" if has_own_word else answer.finish_note])],
                    "claims": [result_of(Claim, claim) for claim in answer.claims],
                    "unsupported": list(answer.unsupported),
                }
                for ending in _endings(answer, extra):
                    yield replace(ending, refusal=answer.refusal)


async def generated(responses: Stream[api.GenerateResponse], given_notices: Sequence[str] = ()) -> Pieces:
    notices = list(given_notices)
    async with aclosing(responses):
        async for response in responses:
            if (delta := response.delta).text or delta.reasoning or delta.tokens:
                yield Piece(response.usage, delta.choice, delta.text, delta.reasoning, delta.tokens)
            elif response.notice:
                notices.append(response.notice)
            elif response.HasField("completion"):
                for ending in _endings(response.completion, {"citations": [], "notices": notices}):
                    yield ending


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
        word = "stop" if reason in _ENDED else "length"
        yield Piece(result.usage, index, finish_reason=word, prompt=result.prompt, extra=extra)
