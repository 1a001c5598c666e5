"""/v1/chat/completions, /v1/completions and /v1/models."""

from typing import Any

from fastapi import APIRouter, Response

from msa_core.proto import api
from msa_server.gateway.access.guard import Guard
from msa_server.http.events import STREAMED, EventStream
from msa_server.http.openai.bodies import Body, CompletionBody, StreamOptions
from msa_server.http.openai.chat_body import ChatBody
from msa_server.http.openai.chats import Chats
from msa_server.http.openai.names import bank_named
from msa_server.http.openai.pieces import Pieces
from msa_server.http.openai.replies import Reply


def openai_routes(guard: Guard, chats: Chats) -> APIRouter:
    routes, names = APIRouter(prefix="/v1", tags=["OpenAI"]), chats.names

    @routes.post("/chat/completions", response_model=None, responses=STREAMED)
    async def chat(body: ChatBody) -> dict[str, Any] | Response:
        """The reply, or its chunks with a finish reason, also have `citations`, `notices` and `missing_shards`."""
        writer = Reply(names.shown(body.model), True, bool(body.logprobs), by_function=bool(body.functions))
        return await _reply(body, writer, await chats.chat(body, show_retrieval=True))

    @routes.post("/completions", response_model=None, responses=STREAMED)
    async def complete(body: CompletionBody) -> dict[str, Any] | Response:
        """Continues each prompt as it is. With several, the choices of one follow those of the one before."""
        is_scored = body.logprobs is not None and body.logprobs is not False
        return await _reply(body, Reply(names.shown(body.model), False, is_scored), await chats.complete(body))

    @routes.get("/models")
    async def list_models() -> dict[str, Any]:
        """The model, its adapters, and as `bank:NAME` each bank that the key may read."""
        banks = (await guard.list_banks(api.ListBanksRequest())).banks
        return {"object": "list", "data": names.cards([bank.name for bank in banks])}

    @routes.get("/models/{model:path}")
    async def get_model(model: str) -> dict[str, Any]:
        if bank := bank_named(model):
            await chats.require_bank(bank)
        return names.card_of(model)

    return routes


async def _reply(body: Body, writer: Reply, pieces: Pieces) -> dict[str, Any] | Response:
    if body.stream:
        return EventStream(writer.chunks(pieces, body.stream_options or StreamOptions()))
    return await writer.whole(pieces)
