"""/v1/chat/completions, /v1/completions and /v1/models."""

import time
from pathlib import PurePath
from typing import Any

from fastapi import APIRouter, Response

from msa_core.errors import quoted
from msa_core.rpc.services import Stream
from msa_server.gateway.context import Context
from msa_server.http.events import STREAMED, EventStream
from msa_server.http.failures import ModelNotFound
from msa_server.http.openai.bodies import Body, ChatBody, CompletionBody, StreamOptions
from msa_server.http.openai.replies import Piece, Reply, answered, generated
from msa_server.services import DEFAULT_BANK, Api


def openai_routes(gateway: Api, context: Context) -> APIRouter:
    routes, name = APIRouter(prefix="/v1", tags=["OpenAI"]), context.checkpoint.name
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "msa-server"}
    card["max_model_len"] = context.checkpoint.max_positions

    def require_model(model: str | None) -> None:
        if model and model not in (name, PurePath(name).name, "default"):
            raise ModelNotFound(f"there is no model {quoted(model)}; this server has {quoted(name, 200)}")

    async def reply(body: Body, pieces: Stream[Piece]) -> dict[str, Any] | Response:
        writer = Reply(name, isinstance(body, ChatBody))
        if body.stream:
            return EventStream(writer.chunks(pieces, body.stream_options or StreamOptions()))
        return await writer.whole(pieces)

    @routes.post("/chat/completions", response_model=None, responses=STREAMED)
    async def chat(body: ChatBody) -> dict[str, Any] | Response:
        """The reply, or its chunk with a finish reason, also has `citations`, `notices` and `missing_shards`."""
        require_model(body.model)
        body.require_supported()
        if (await context.bank(DEFAULT_BANK)).documents if body.memory is None else body.memory:
            return await reply(body, answered(gateway.ask(body.ask())))
        return await reply(body, generated(gateway.generate(body.without_memory())))

    @routes.post("/completions", response_model=None, responses=STREAMED)
    async def complete(body: CompletionBody) -> dict[str, Any] | Response:
        """Continues a prompt as it is."""
        require_model(body.model)
        body.require_supported()
        return await reply(body, generated(gateway.generate(body.generation())))

    @routes.get("/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @routes.get("/models/{model:path}")
    async def get_model(model: str) -> dict[str, Any]:
        require_model(model)
        return card

    return routes
