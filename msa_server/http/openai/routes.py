"""/v1/chat/completions, /v1/completions and /v1/models."""

from typing import Any

from fastapi import APIRouter, Response

from msa_core.proto import api
from msa_server.gateway.access.guard import Guard
from msa_server.http.events import STREAMED, EventStream
from msa_server.http.openai.bodies import Body, ChatBody, CompletionBody, StreamOptions
from msa_server.http.openai.memory import Memories
from msa_server.http.openai.names import ModelNames
from msa_server.http.openai.pieces import Pieces, answered, generated, side_by_side
from msa_server.http.openai.replies import Reply


def openai_routes(guard: Guard, names: ModelNames, memories: Memories) -> APIRouter:
    routes = APIRouter(prefix="/v1", tags=["OpenAI"])

    async def readable(named: str) -> str:
        bank = named or memories.default_bank
        guard.require(api.SCOPE_READ, bank)
        await memories.await_loaded(bank)
        return bank

    async def reply(body: Body, decoding: api.Decoding, pieces: Pieces) -> dict[str, Any] | Response:
        writer = Reply(names.shown(body.model), isinstance(body, ChatBody), decoding.HasField("logprobs"))
        if body.stream:
            return EventStream(writer.chunks(pieces, body.stream_options or StreamOptions()))
        return await writer.whole(pieces)

    @routes.post("/chat/completions", response_model=None, responses=STREAMED)
    async def chat(body: ChatBody) -> dict[str, Any] | Response:
        """The reply, or its chunks with a finish reason, also have `citations`, `notices` and `missing_shards`."""
        adapter = names.adapter_of(body.model)
        body.require_supported()
        remembers = await memories.is_used_by_default() if body.memory is None else body.memory
        if not remembers:
            notices = await memories.notices_without() if body.memory is None else []
            generation = body.without_memory(adapter)
            return await reply(body, generation.decoding, generated(guard.generate(generation), notices))
        request = body.with_memory(adapter)
        request.bank = await readable(request.bank)
        return await reply(body, request.decoding, answered(guard.ask(request)))

    @routes.post("/completions", response_model=None, responses=STREAMED)
    async def complete(body: CompletionBody) -> dict[str, Any] | Response:
        """Continues each prompt as it is. With several, the choices of one follow those of the one before."""
        adapter = names.adapter_of(body.model)
        body.require_supported()
        requests = body.generations(adapter)
        for request in requests:
            if request.HasField("memory"):
                request.memory.bank = await readable(request.memory.bank)
        each = [generated(guard.generate(request)) for request in requests]
        return await reply(body, requests[0].decoding, side_by_side(each, body.n or 1))

    @routes.get("/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": names.cards()}

    @routes.get("/models/{model:path}")
    async def get_model(model: str) -> dict[str, Any]:
        return names.card_of(model)

    return routes
