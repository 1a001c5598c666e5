"""Pieces as the OpenAI API's responses and chunks."""

import time
import uuid
from collections import defaultdict
from contextlib import aclosing
from typing import Any

from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_server.http.events import event
from msa_server.http.openai import logprobs
from msa_server.http.openai.bodies import StreamOptions
from msa_server.http.openai.pieces import Piece, Pieces, whole


class Reply:
    def __init__(self, model: str, chat: bool, scored: bool, by_function: bool = False) -> None:
        """A request that gave `functions`, the older form of tools, is answered `by_function`."""
        self._by_function = by_function
        self._chat = chat
        self._scored = scored
        self._head = {"id": f"{'chat' * chat}cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        # By choice that has begun, the length of its tokens' text.
        self._offsets: dict[int, int] = {}

    async def whole(self, pieces: Pieces) -> dict[str, Any]:
        by_choice = defaultdict(list)
        async for piece in pieces:
            by_choice[piece.choice].append(piece)
        choices = [self._choice("message", whole(own)) for _, own in sorted(by_choice.items())]
        return self._body("chat.completion", choices, usage=_usage(piece.usage), **piece.extra)

    async def chunks(self, pieces: Pieces, options: StreamOptions) -> Stream[bytes]:
        async with aclosing(pieces):
            async for piece in pieces:
                usage = _usage(piece.usage) if options.continuous_usage_stats else None
                choices = [self._choice("delta", piece)]
                yield event(self._body("chat.completion.chunk", choices, usage=usage, **piece.extra))
        if options.include_usage:
            yield event(self._body("chat.completion.chunk", [], usage=_usage(piece.usage)))
        yield b"data: [DONE]\n\n"

    def _choice(self, key: str, piece: Piece) -> dict[str, Any]:
        first, offset = piece.choice not in self._offsets, self._offsets.get(piece.choice, 0)
        self._offsets[piece.choice] = offset + sum(len(token.text) for token in piece.tokens)
        said: dict[str, Any] = {"role": "assistant"} if first else {}
        said |= {"content": piece.text} if first or piece.text or not piece.finish_reason else {}
        said |= {"reasoning_content": piece.reasoning} if piece.reasoning else {}
        said |= {"content": None, "refusal": piece.refusal} if piece.refusal else {}
        said |= self._calls(piece, is_whole=key == "message") if piece.calls else {}
        scores = None
        if self._scored:
            scores = logprobs.for_chat(piece.tokens) if self._chat else logprobs.for_completion(piece.tokens, offset)
        content: dict[str, Any] = {key: said} if self._chat else {"text": piece.text}
        reason = "function_call" if self._by_function and piece.finish_reason == "tool_calls" else piece.finish_reason
        return {"index": piece.choice, **content, "logprobs": scores, "finish_reason": reason}

    def _calls(self, piece: Piece, is_whole: bool) -> dict[str, Any]:
        calls: list[dict[str, Any]] = []
        for call in piece.calls:
            function = {"arguments": call.arguments} | ({"name": call.name} if call.name else {})
            head = {"id": call.id, "type": "function"} if call.id else {}
            calls.append(({} if is_whole else {"index": call.index}) | head | {"function": function})
        said = {"function_call": calls[0]["function"]} if self._by_function else {"tool_calls": calls}
        return {"content": piece.text or None, **said}

    def _body(self, chat_kind: str, choices: list[dict[str, Any]], **more: object) -> dict[str, Any]:
        return {**self._head, "object": chat_kind if self._chat else "text_completion", "choices": choices, **more}


def _usage(usage: api.Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
