"""/v1/chat/completions, /v1/completions and /v1/models."""

import time
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from fastapi import APIRouter, Response

from msa_core.errors import quoted
from msa_core.proto import api
from msa_server.gateway.access.guard import Guard
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.text.model import ServedModel
from msa_server.http.events import STREAMED, EventStream
from msa_server.http.failures import ModelNotFound
from msa_server.http.openai.bodies import Body, ChatBody, CompletionBody, StreamOptions
from msa_server.http.openai.memory import Memories
from msa_server.http.openai.replies import Reply, answered, generated


def openai_routes(guard: Guard, served: ServedModel, cluster: Cluster, memories: Memories) -> APIRouter:
    routes, name = APIRouter(prefix="/v1", tags=["OpenAI"]), served.checkpoint.name
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "msa-server"}
    card["max_model_len"] = served.checkpoint.max_positions

    def adapter_of(model: str | None) -> str:
        """An adapter is served as a model of its own."""
        if not model or model in (name, PurePath(name).name, "default"):
            return ""
        if model not in cluster.adapters():
            names = ", ".join([quoted(name, 200), *map(quoted, sorted(cluster.adapters()))])
            raise ModelNotFound(f"there is no model {quoted(model)}; this server has {names}")
        return model

    def card_of(adapter: str) -> dict[str, Any]:
        return card | {"id": adapter, "parent": name} if adapter else card

    async def readable(named: str) -> str:
        bank = named or memories.default_bank
        guard.require(api.SCOPE_READ, bank)
        await memories.await_loaded(bank)
        return bank

    async def reply(
        body: Body, request: api.AskRequest | api.GenerateRequest, notices: Sequence[str] = ()
    ) -> dict[str, Any] | Response:
        if isinstance(request, api.AskRequest):
            pieces = answered(guard.ask(request))
        else:
            pieces = generated(guard.generate(request), notices)
        model, scored = request.decoding.adapter or name, request.decoding.HasField("logprobs")
        writer = Reply(model, isinstance(body, ChatBody), scored, served.tokenizer.decode)
        if body.stream:
            return EventStream(writer.chunks(pieces, body.stream_options or StreamOptions()))
        return await writer.whole(pieces)

    @routes.post("/chat/completions", response_model=None, responses=STREAMED)
    async def chat(body: ChatBody) -> dict[str, Any] | Response:
        """The reply, or its chunks with a finish reason, also have `citations`, `notices` and `missing_shards`."""
        adapter = adapter_of(body.model)
        body.require_supported()
        remembers = await memories.is_used_by_default() if body.memory is None else body.memory
        if not remembers:
            notices = await memories.notices_without() if body.memory is None else []
            return await reply(body, body.without_memory(adapter), notices)
        request = body.ask(adapter)
        request.bank = await readable(request.bank)
        return await reply(body, request)

    @routes.post("/completions", response_model=None, responses=STREAMED)
    async def complete(body: CompletionBody) -> dict[str, Any] | Response:
        """Continues a prompt as it is."""
        adapter = adapter_of(body.model)
        body.require_supported()
        request = body.generation(adapter)
        if request.HasField("memory"):
            request.memory.bank = await readable(request.memory.bank)
        return await reply(body, request)

    @routes.get("/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card, *map(card_of, sorted(cluster.adapters()))]}

    @routes.get("/models/{model:path}")
    async def get_model(model: str) -> dict[str, Any]:
        return card_of(adapter_of(model))

    return routes
