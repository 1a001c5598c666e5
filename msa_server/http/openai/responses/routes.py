"""/v1/responses. A response is kept for the key that made it, so that a later one can go on from it."""

import time
from contextlib import aclosing

from fastapi import APIRouter, Response
from sqlalchemy import Connection

from msa_core.errors import InvalidArgument, NotFound, quoted
from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_server import limits
from msa_server.gateway.access.keyring import key_name
from msa_server.gateway.catalog import records
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.records import Kind, Record
from msa_server.http.events import STREAMED, EventStream, named_by_type
from msa_server.http.openai.bodies import Memory
from msa_server.http.openai.chat_body import ChatBody
from msa_server.http.openai.chats import Chats
from msa_server.http.openai.objects import DAY_SECONDS, Object, PagingQuery, deleted, new_id
from msa_server.http.openai.responses.body import FileSearch, ResponseBody
from msa_server.http.openai.responses.output import Output
from msa_server.http.openai.stores import Stores

_KEPT_SECONDS = 30 * DAY_SECONDS
# An adapted model reads no more passages than this unless it is told to.
_USUAL_PASSAGES = 3


def response_routes(chats: Chats, stores: Stores, catalog: Database) -> APIRouter:
    routes = APIRouter(prefix="/v1/responses", tags=["OpenAI"])

    async def kept(events: Stream[Object], items: list[Object], owner: str) -> Stream[Object]:
        async with aclosing(events):
            async for event in events:
                if event["type"] in ("response.completed", "response.incomplete"):
                    await catalog.write(records.SCOPE, records.put, _record_of(event["response"], items, owner))
                yield event

    @routes.post("", response_model=None, responses=STREAMED)
    async def create_response(body: ResponseBody) -> Object | Response:
        """With `file_search`, it answers from the store that has the best passage."""
        items = body.items()
        chat = body.chat(await catalog.read(_items_through, key_name(), body.previous_response_id) + items)
        query = None
        if search := body.file_search():
            query = chat.without_memory("").chat.message
            chat.memory = await _memory_for(search, query, chat, stores)
        output = Output(_head_of(body, chats), query, "file_search_call.results" in (body.include or ()))
        events = output.events(await chats.chat(chat))
        events = events if body.store is False else kept(events, items, key_name())
        if body.stream:
            return EventStream(named_by_type(events))
        response: Object = [event async for event in events][-1]["response"]
        return response

    @routes.get("/{id}")
    async def get_response(id: str) -> Object:
        response: Object = (await catalog.read(_stored, key_name(), id)).body["response"]
        return response

    @routes.get("/{id}/input_items")
    async def list_input_items(id: str, paging: PagingQuery) -> Object:
        return paging.page_of((await catalog.read(_stored, key_name(), id)).body["input"])

    @routes.delete("/{id}")
    async def delete_response(id: str) -> Object:
        await catalog.read(_stored, key_name(), id)
        await catalog.write(records.SCOPE, records.delete, Kind.RESPONSE, key_name(), id)
        await catalog.erase_deleted()
        return deleted(id, "response")

    return routes


async def _memory_for(search: FileSearch, query: str, chat: ChatBody, stores: Stores) -> Memory:
    best = dict.fromkeys(search.vector_store_ids, 0.0)
    for id in best:
        await stores.bank(id, api.SCOPE_READ)
        await stores.note_use(id)
        if len(best) > 1:
            best[id] = max((hit.score for hit in await stores.search(id, query, search)), default=0)
    bank = max(best, key=best.__getitem__)
    given = chat.memory if isinstance(chat.memory, Memory) else Memory()
    chosen: Object = {"bank": bank, "filter": search.filter or given.filter}
    if search.max_num_results < _USUAL_PASSAGES:
        chosen["top_k"] = search.max_num_results
    if search.threshold and (await stores.bank(bank, api.SCOPE_READ)).settings.adapted:
        chosen["min_relevance"] = search.threshold
    return given.model_copy(update=chosen)


def _head_of(body: ResponseBody, chats: Chats) -> Object:
    repeated = {"instructions", "max_output_tokens", "previous_response_id", "reasoning", "temperature", "top_p"}
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": chats.names.shown(body.model),
        "error": None,
        "incomplete_details": None,
        "metadata": body.metadata or {},
        "store": body.store is not False,
        "text": body.text.model_dump() if body.text else {"format": {"type": "text"}},
        "tools": body.tools or [],
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        **body.model_dump(include=repeated),
    }


def _record_of(response: Object, items: list[Object], owner: str) -> Record:
    """Without the passages that a search found, which must go when their documents do."""
    output = [{name: value for name, value in item.items() if name != "results"} for item in response["output"]]
    body = {"input": items, "response": response | {"output": output}}
    return Record(Kind.RESPONSE, owner, response["id"], body, expires=time.time() + _KEPT_SECONDS)


def _stored(db: Connection, owner: str, id: str) -> Record:
    if record := records.find(db, Kind.RESPONSE, owner, id):
        return record
    raise NotFound(f"there is no response {quoted(id)}")


def _items_through(db: Connection, owner: str, id: str | None) -> list[Object]:
    """The inputs and outputs of that response and of all that it went on from."""
    items: list[Object] = []
    while id:
        body = _stored(db, owner, id).body
        items[:0] = body["input"] + body["response"]["output"]
        if len(items) > 2 * limits.TURNS:
            raise InvalidArgument(f"the conversation has more than {limits.TURNS} turns")
        id = body["response"]["previous_response_id"]
    return items
