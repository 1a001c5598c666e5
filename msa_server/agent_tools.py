"""A bank as the tools of an MCP server."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from importlib import metadata
from typing import Annotated, Any

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from msa_core.errors import NotFound, describe, quoted, reported
from msa_core.proto import api
from msa_server.client.link import Link
from msa_server.client.options import fitting
from msa_server.gateway.catalog.filters import all_of, holds, parse_filter, required_values
from msa_server.gateway.text.memories import recallable_by
from msa_server.metadata import plain, struct_of
from msa_server.services import Api

_INSTRUCTIONS = "A long-term memory, with the user's documents. Search it before you say that you don't know something."
_READS = ToolAnnotations(read_only_hint=True, open_world_hint=False)
_ADDS = ToolAnnotations(read_only_hint=False, destructive_hint=False, idempotent_hint=True, open_world_hint=False)
_DELETES = ToolAnnotations(read_only_hint=False, destructive_hint=True, open_world_hint=False)
_READ_CHARACTERS = 20_000

Filter = Annotated[dict[str, Any] | None, Field(description='On metadata, such as {"year": {"$gte": 2020}}.')]


@dataclass(frozen=True)
class Passage:
    # Its document's, for `read` and `forget`.
    id: str
    text: str
    title: str
    page: int | None
    # When it was said or stored.
    time: str | None


@dataclass(frozen=True)
class Found:
    hits: list[Passage]
    notices: list[str]


@dataclass(frozen=True)
class Answered:
    answer: str
    citations: list[Passage]
    notices: list[str]


@dataclass(frozen=True)
class Excerpt:
    text: str
    # Where the text goes on, if it does.
    next_offset: int | None


@dataclass(frozen=True)
class Memory:
    id: str


class AgentTools:
    def __init__(self, link: Link, template: api.AskRequest) -> None:
        """`template` has the bank, the user, the filter and how to answer. No call can change those."""
        self._link = link
        self._template = template

    def server(self) -> MCPServer:
        version = metadata.version("msa-server")
        server = MCPServer("msa-server", instructions=_INSTRUCTIONS, version=version, log_level=None)
        for tool in (self.search, self.ask, self.read):
            server.add_tool(tool, annotations=_READS)
        server.add_tool(self.remember, annotations=_ADDS)
        server.add_tool(self.forget, annotations=_DELETES)
        return server

    async def search(self, query: str, limit: int = 5, filter: Filter = None) -> Found:
        """Find the memories and passages that bear on a query, the best first. Where two disagree, trust the later."""
        async with self._calling() as gateway:
            asked = self._asking(query, filter)
            shared = {name: getattr(asked, name) for name in ("bank", "user", "filter", "routing", "cache_salt")}
            found = await gateway.search(api.SearchRequest(question=query, limit=limit, **shared))
        return Found(list(map(_passage, found.hits)), list(found.notices))

    async def ask(self, question: str, filter: Filter = None) -> Answered:
        """Have the server's own model answer a question from the memories and documents, with its sources."""
        async with self._calling() as gateway:
            answer = [response async for response in gateway.ask(self._asking(question, filter))][-1].answer
        notices = [*answer.notices, answer.finish_note] if answer.finish_note else list(answer.notices)
        return Answered(answer.text, list(map(_passage, answer.citations)), notices)

    async def read(self, id: str, offset: Annotated[int, Field(ge=0)] = 0) -> Excerpt:
        """Read a whole document or memory, by its id. A long one comes a part at a time."""
        async with self._calling() as gateway:
            text = (await self._document(gateway, id)).text
        end = offset + _READ_CHARACTERS
        return Excerpt(text[offset:end], end if end < len(text) else None)

    async def remember(self, text: str, ttl_seconds: float | None = None) -> Memory:
        """Keep a fact or a note, for good or for so many seconds. Write it so that it makes sense alone."""
        asked = self._template
        async with self._calling() as gateway:
            labels = struct_of(required_values(parse_filter(plain(asked.filter))))
            keeping = api.Keeping(ttl_seconds=ttl_seconds, metadata=labels)
            request = api.RememberRequest(bank=asked.bank, user=asked.user, turns=[{"text": text}], keeping=keeping)
            return Memory((await gateway.remember(request)).ids[0])

    async def forget(self, id: str) -> Memory:
        """Delete a memory or a document for good, by the id that `remember` or `search` gave."""
        async with self._calling() as gateway:
            await self._document(gateway, id)
            await gateway.delete_documents(api.DeleteDocumentsRequest(bank=self._template.bank, ids=[id]))
        return Memory(id)

    def _asking(self, question: str, filter: dict[str, Any] | None) -> api.AskRequest:
        request = api.AskRequest()
        request.CopyFrom(self._template)
        request.question = question
        request.filter.CopyFrom(struct_of(all_of(plain(request.filter), filter or {})))
        return request

    async def _document(self, gateway: Api, id: str) -> api.Document:
        """Only one that a search could find."""
        asked = self._template
        document = (await gateway.get_document(api.GetDocumentRequest(bank=asked.bank, id=id))).document
        visible = all_of(plain(asked.filter), recallable_by(asked.user))
        if not holds(parse_filter(visible), plain(document.metadata)):
            raise NotFound(f"the bank {quoted(asked.bank)} has no document {quoted(id)}")
        return document

    @contextlib.asynccontextmanager
    async def _calling(self) -> AsyncIterator[Api]:
        """The SDK would tell the agent nothing of a failure, and log all of it."""
        try:
            with fitting("the call"):
                yield await self._link.open()
        except Exception as error:
            raise ToolError(describe(reported(error, "an agent's call"))) from None


def _passage(found: api.Citation | api.SearchHit) -> Passage:
    page = found.page if found.HasField("page") else None
    return Passage(
        found.id, found.text, found.title, page, found.time.ToJsonString() if found.HasField("time") else None
    )
