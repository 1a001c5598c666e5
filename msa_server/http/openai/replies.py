"""Our events, as the OpenAI API's responses and chunks."""

import time
import uuid
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_server.client.results import Citation, result_of
from msa_server.http.events import event
from msa_server.http.openai.bodies import StreamOptions

_ENDED = (api.FINISH_REASON_STOP, api.FINISH_REASON_NO_ANSWER, api.FINISH_REASON_NOTHING_RELEVANT)
_NOTICES = {
    api.FINISH_REASON_NOTHING_RELEVANT: "no passage is relevant, so the model wasn't asked",
    api.FINISH_REASON_NO_ANSWER: "the model ended without an answer",
    api.FINISH_REASON_MAX_ROUNDS: "no answer within the most rounds allowed",
    api.FINISH_REASON_MAX_INJECTED_TOKENS: "no answer within the most passage text allowed",
}


@dataclass(frozen=True)
class Piece:
    """More text, or with a finish reason the end."""

    text: str
    usage: api.Usage
    finish_reason: str | None = None
    # The fields of our own.
    extra: dict[str, Any] = field(default_factory=dict)


async def answered(responses: Stream[api.AskResponse]) -> Stream[Piece]:
    async with aclosing(responses):
        async for response in responses:
            if response.text:
                yield Piece(response.text, response.usage)
            elif response.HasField("answer"):
                answer = response.answer
                yield _end(answer, [result_of(Citation, cited) for cited in answer.citations], list(answer.notices))


async def generated(responses: Stream[api.GenerateResponse]) -> Stream[Piece]:
    notices = []
    async with aclosing(responses):
        async for response in responses:
            if response.delta.text:
                yield Piece(response.delta.text, response.usage)
            elif response.notice:
                notices.append(response.notice)
            elif response.HasField("completion"):
                yield _end(response.completion, [], notices)


class Reply:
    def __init__(self, model: str, chat: bool) -> None:
        self._chat = chat
        self._head = {"id": f"{'chat' * chat}cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    async def whole(self, pieces: Stream[Piece]) -> dict[str, Any]:
        *texts, end = [piece async for piece in pieces]
        text = "".join(piece.text for piece in texts)
        content = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        return self._body("chat.completion", [_choice(content, end)], usage=_usage(end.usage), **end.extra)

    async def chunks(self, pieces: Stream[Piece], options: StreamOptions) -> Stream[bytes]:
        role = {"role": "assistant"}
        async with aclosing(pieces):
            async for piece in pieces:
                delta = role | ({"content": piece.text} if piece.text or role else {})
                choice, role = _choice({"delta": delta} if self._chat else {"text": piece.text}, piece), {}
                usage = _usage(piece.usage) if options.continuous_usage_stats else None
                yield event(self._body("chat.completion.chunk", [choice], usage=usage, **piece.extra))
        if options.include_usage:
            yield event(self._body("chat.completion.chunk", [], usage=_usage(piece.usage)))
        yield b"data: [DONE]\n\n"

    def _body(self, chat_kind: str, choices: list[dict[str, Any]], **more: object) -> dict[str, Any]:
        return {**self._head, "object": chat_kind if self._chat else "text_completion", "choices": choices, **more}


def _end(result: api.Answer | api.Completion, citations: list[Citation], notices: list[str]) -> Piece:
    reason = result.finish_reason
    finish = "stop" if reason in _ENDED else "length"
    notices = [*notices, _NOTICES[reason]] if reason in _NOTICES else notices
    extra = {"citations": citations, "notices": notices, "missing_shards": list(result.missing_shards)}
    return Piece("", result.usage, finish, extra)


def _choice(content: dict[str, Any], piece: Piece) -> dict[str, Any]:
    return {"index": 0, **content, "logprobs": None, "finish_reason": piece.finish_reason}


def _usage(usage: api.Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
