"""Pieces as the OpenAI API's responses and chunks."""

import time
import uuid
from collections import defaultdict
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_server.http.events import event
from msa_server.http.openai import logprobs
from msa_server.http.openai.bodies import StreamOptions
from msa_server.http.openai.pieces import Piece, Pieces


class Reply:
    def __init__(self, model: str, chat: bool, scored: bool) -> None:
        self._chat = chat
        self._scored = scored
        self._head = {"id": f"{'chat' * chat}cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        # By choice that has begun, the length of its tokens' text.
        self._offsets: dict[int, int] = {}

    async def whole(self, pieces: Pieces) -> dict[str, Any]:
        by_choice = defaultdict(list)
        async for piece in pieces:
            by_choice[piece.choice].append(piece)
        choices = []
        for _, (*parts, end) in sorted(by_choice.items()):
            message = replace(
                end,
                text=end.prompt.text + "".join(part.text for part in parts),
                reasoning="".join(part.reasoning for part in parts),
                tokens=[*end.prompt.tokens, *(token for part in parts for token in part.tokens)],
            )
            choices.append(self._choice("message", message))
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
        said: dict[str, str | None] = {"role": "assistant"} if first else {}
        said |= {"content": piece.text} if first or piece.text or not piece.finish_reason else {}
        said |= {"reasoning_content": piece.reasoning} if piece.reasoning else {}
        said |= {"content": None, "refusal": piece.refusal} if piece.refusal else {}
        scores = None
        if self._scored:
            scores = logprobs.for_chat(piece.tokens) if self._chat else logprobs.for_completion(piece.tokens, offset)
        content: dict[str, Any] = {key: said} if self._chat else {"text": piece.text}
        return {"index": piece.choice, **content, "logprobs": scores, "finish_reason": piece.finish_reason}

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
