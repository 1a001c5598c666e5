"""/v1/messages."""

import json
from collections.abc import Iterator
from contextlib import aclosing

from fastapi import APIRouter, Response

from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_server.gateway.access.guard import Guard
from msa_server.http.anthropic.body import MessagesBody
from msa_server.http.events import STREAMED, EventStream, named_by_type
from msa_server.http.openai.chats import Chats
from msa_server.http.openai.objects import Object, new_id
from msa_server.http.openai.pieces import Piece, Pieces, whole

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_THINKING = {"type": "thinking", "thinking": "", "signature": ""}
_TEXT = {"type": "text", "text": ""}


def anthropic_routes(guard: Guard, chats: Chats) -> APIRouter:
    routes = APIRouter(prefix="/v1/messages", tags=["Anthropic"])

    @routes.post("", response_model=None, responses=STREAMED)
    async def create_message(body: MessagesBody) -> Object | Response:
        """It answers from a bank as a chat does, and a whole reply has a chat's `citations` and `notices`."""
        head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": chats.names.shown(body.model)}
        pieces = await chats.chat(body.chat())
        if body.stream:
            return EventStream(named_by_type(_Blocks(head).events(pieces)))
        reply = whole([piece async for piece in pieces])
        return head | {"content": _content_of(reply), "usage": _usage(reply.usage)} | _ending(reply) | reply.extra

    @routes.post("/count_tokens")
    async def count_tokens(body: MessagesBody) -> Object:
        """Without any passages of a bank."""
        chat = body.chat().without_memory(chats.names.adapter_of(body.model)).chat
        return {"input_tokens": len((await guard.tokenize(api.TokenizeRequest(chat=chat))).token_ids)}

    return routes


class _Blocks:
    """Streams one message."""

    def __init__(self, head: Object) -> None:
        self._head = head
        self._has_started = False
        self._index = -1
        self._open: Object | None = None

    async def events(self, pieces: Pieces) -> Stream[Object]:
        async with aclosing(pieces):
            async for piece in pieces:
                for event in self._events_of(piece):
                    yield event

    def _events_of(self, piece: Piece) -> Iterator[Object]:
        if not self._has_started:
            self._has_started = True
            empty: Object = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(piece.usage)}
            yield {"type": "message_start", "message": self._head | empty}
        if piece.reasoning:
            yield from self._add(_THINKING, {"type": "thinking_delta", "thinking": piece.reasoning})
        if text := piece.text or piece.refusal:
            yield from self._add(_TEXT, {"type": "text_delta", "text": text})
        for call in piece.calls:
            block = _tool_use(call) if call.name else self._open
            yield from self._add(block, {"type": "input_json_delta", "partial_json": call.arguments})
        if piece.finish_reason:
            yield from self._close()
            yield {"type": "message_delta", "delta": _ending(piece), "usage": _usage(piece.usage)}
            yield {"type": "message_stop"}

    def _add(self, block: Object | None, delta: Object) -> Iterator[Object]:
        if block is not self._open:
            yield from self._close()
            self._open = block
            self._index += 1
            yield {"type": "content_block_start", "index": self._index, "content_block": block}
        yield {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close(self) -> Iterator[Object]:
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}


def _content_of(reply: Piece) -> list[Object]:
    thinking = [_THINKING | {"thinking": reply.reasoning}] if reply.reasoning else []
    text = [_TEXT | {"text": reply.text or reply.refusal}] if reply.text or not reply.calls else []
    return [*thinking, *text, *map(_tool_use, reply.calls)]


def _tool_use(call: api.ToolCall) -> Object:
    try:
        arguments = json.loads(call.arguments)
    except ValueError:  # They are yet to come, or were cut short.
        arguments = {}
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _ending(piece: Piece) -> Object:
    reason = "refusal" if piece.refusal else "stop_sequence" if piece.stop_string else None
    return {
        "stop_reason": reason or _STOP_REASONS[piece.finish_reason or ""],
        "stop_sequence": piece.stop_string or None,
    }


def _usage(usage: api.Usage) -> Object:
    """There, cached tokens aren't among the input's."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }
