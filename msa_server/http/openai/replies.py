"""Our events, as the OpenAI API's responses and chunks."""

import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_server.client.results import Citation, Claim, result_of
from msa_server.http.events import event
from msa_server.http.openai import logprobs
from msa_server.http.openai.bodies import StreamOptions

_ENDED = (api.FINISH_REASON_STOP, api.FINISH_REASON_NO_ANSWER, api.FINISH_REASON_NOTHING_RELEVANT)


@dataclass(frozen=True)
class Piece:
    """More of one choice."""

    usage: api.Usage
    choice: int = 0
    text: str = ""
    reasoning: str = ""
    tokens: Sequence[api.ScoredToken] = ()
    refusal: str = ""


@dataclass(frozen=True)
class End:
    usage: api.Usage
    # One for each choice.
    finish_reasons: list[str]
    prompt: Sequence[api.ScoredToken]
    # The fields of our own.
    extra: dict[str, Any]
    refusal: str = ""


async def answered(responses: Stream[api.AskResponse]) -> Stream[Piece | End]:
    async with aclosing(responses):
        async for response in responses:
            if response.WhichOneof("event") in ("text", "reasoning"):
                yield Piece(response.usage, response.choice, response.text, response.reasoning, response.tokens)
            elif response.HasField("answer"):
                answer = response.answer
                notices = list(answer.notices)
                if (
                    answer.finish_note and answer.finish_reason != api.FINISH_REASON_LENGTH
                ):  # OpenAI has a word for that.
                    notices.append(answer.finish_note)
                end = _end(answer, [result_of(Citation, cited) for cited in answer.citations], notices)
                claims = [result_of(Claim, claim) for claim in answer.claims]
                checked = {"claims": claims, "unsupported": list(answer.unsupported)}
                yield replace(end, refusal=answer.refusal, extra=end.extra | checked)


async def generated(responses: Stream[api.GenerateResponse], given_notices: Sequence[str]) -> Stream[Piece | End]:
    notices = list(given_notices)
    async with aclosing(responses):
        async for response in responses:
            if (delta := response.delta).text or delta.reasoning or delta.tokens:
                yield Piece(response.usage, delta.choice, delta.text, delta.reasoning, delta.tokens)
            elif response.notice:
                notices.append(response.notice)
            elif response.HasField("completion"):
                yield _end(response.completion, [], notices)


class Reply:
    def __init__(self, model: str, chat: bool, scored: bool, decode: Callable[[list[int]], str]) -> None:
        self._chat = chat
        self._scored = scored
        self._decode = decode
        self._head = {"id": f"{'chat' * chat}cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        # By choice that has begun, the length of its tokens' text.
        self._offsets: dict[int, int] = {}

    async def whole(self, pieces: Stream[Piece | End]) -> dict[str, Any]:
        *parts, end = [piece async for piece in pieces]
        assert isinstance(end, End)
        echo, choices = self._decode([token.id for token in end.prompt]), []
        for index, reason in enumerate(end.finish_reasons):
            own = [part for part in parts if isinstance(part, Piece) and part.choice == index]
            text, reasoning = "".join(part.text for part in own), "".join(part.reasoning for part in own)
            tokens = [*end.prompt, *(token for part in own for token in part.tokens)]
            message = Piece(end.usage, index, echo + text, reasoning, tokens, end.refusal)
            choices.append(self._choice("message", message, reason))
        return self._body("chat.completion", choices, usage=_usage(end.usage), **end.extra)

    async def chunks(self, pieces: Stream[Piece | End], options: StreamOptions) -> Stream[bytes]:
        async with aclosing(pieces):
            async for piece in pieces:
                more: dict[str, Any] = {"usage": _usage(piece.usage) if options.continuous_usage_stats else None}
                if isinstance(piece, Piece):
                    yield event(self._body("chat.completion.chunk", [self._choice("delta", piece)], **more))
                    continue
                for index, reason in enumerate(piece.finish_reasons):
                    choice = self._choice("delta", Piece(piece.usage, index, refusal=piece.refusal), reason)
                    yield event(self._body("chat.completion.chunk", [choice], **more, **piece.extra))
        if options.include_usage:
            yield event(self._body("chat.completion.chunk", [], usage=_usage(piece.usage)))
        yield b"data: [DONE]\n\n"

    def _choice(self, key: str, piece: Piece, finish_reason: str | None = None) -> dict[str, Any]:
        first, offset = piece.choice not in self._offsets, self._offsets.get(piece.choice, 0)
        self._offsets[piece.choice] = offset + sum(len(token.text) for token in piece.tokens)
        said: dict[str, str | None] = {}
        said |= ({"role": "assistant"} if first else {}) | ({"content": piece.text} if piece.text or first else {})
        said |= {"reasoning_content": piece.reasoning} if piece.reasoning else {}
        said |= {"content": None, "refusal": piece.refusal} if piece.refusal else {}
        scores = None
        if self._scored:
            scores = logprobs.for_chat(piece.tokens) if self._chat else logprobs.for_completion(piece.tokens, offset)
        content: dict[str, Any] = {key: said} if self._chat else {"text": piece.text}
        return {"index": piece.choice, **content, "logprobs": scores, "finish_reason": finish_reason}

    def _body(self, chat_kind: str, choices: list[dict[str, Any]], **more: object) -> dict[str, Any]:
        return {**self._head, "object": chat_kind if self._chat else "text_completion", "choices": choices, **more}


def _end(result: api.Answer | api.Completion, citations: list[Citation], notices: list[str]) -> End:
    reasons = [choice.finish_reason for choice in result.choices] or [result.finish_reason]
    extra = {"citations": citations, "notices": notices, "missing_shards": list(result.missing_shards)}
    return End(result.usage, ["stop" if each in _ENDED else "length" for each in reasons], result.prompt.tokens, extra)


def _usage(usage: api.Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
