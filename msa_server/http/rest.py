"""Banks, documents, search and questions. The bodies are the Python client's options and results."""

from contextlib import aclosing
from dataclasses import dataclass
from typing import Annotated, Any, NotRequired, Required

from fastapi import APIRouter, Depends, Form, Query, Response, UploadFile
from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from msa_core.errors import NotFound, quoted
from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_server import limits
from msa_server.client import sourcing
from msa_server.client.asynchronous import client_of
from msa_server.client.options import AskOptions, BankOptions, Said, SearchOptions, fitting
from msa_server.client.results import Added, Answer, Bank, DailyUsage, Document, Event, SearchResult, Status, result_of
from msa_server.files.reading import Reading
from msa_server.files.upload import Upload
from msa_server.gateway.access.guard import Guard
from msa_server.gateway.catalog.database import Database
from msa_server.http.events import STREAMED, EventStream, event
from msa_server.http.failures import BadParameter
from msa_server.http.parameters import file_name_of, require_bank_is_meant, require_known_parameters
from msa_server.metadata import json_object, struct_of

_exact = with_config(ConfigDict(extra="forbid"))
Ttl = Annotated[float | None, Query(description="The seconds after which they are deleted.")]
_STRICT = [Depends(require_known_parameters)]


@_exact
class AskBody(AskOptions, total=False):
    question: Required[str]
    stream: bool


@_exact
class SearchBody(SearchOptions, total=False):
    question: Required[str]
    limit: int


@_exact
class BankBody(TypedDict):
    name: str
    settings: NotRequired[BankOptions]


@_exact
class DocumentsBody(TypedDict):
    documents: list[Document]


@_exact
class MemoriesBody(TypedDict, total=False):
    turns: Required[list[str | Said]]
    user: str
    metadata: dict[str, Any]
    ttl: float


@dataclass(frozen=True)
class Remembered:
    ids: list[str]


@dataclass(frozen=True)
class Banks:
    banks: list[Bank]


@dataclass(frozen=True)
class Usages:
    usage: list[DailyUsage]


@dataclass(frozen=True)
class Page:
    """Give `next` as `after` for the following page. It is null on the last."""

    documents: list[Document]
    next: int | None


@dataclass(frozen=True)
class Deleted:
    deleted: int


def question_routes(guard: Guard) -> APIRouter:
    routes, client = (
        APIRouter(prefix="/v1/banks/{bank}", tags=["Questions"], dependencies=_STRICT),
        client_of(guard),
    )

    @routes.post("/search")
    async def search(bank: str, body: SearchBody) -> SearchResult:
        """Ranks passages, without answering."""
        return await client.search(**body, bank=bank)

    @routes.post("/ask", response_model=Answer, responses=STREAMED)
    async def ask(bank: str, body: AskBody) -> Answer | Response:
        """With `stream`, `notice`, `round`, `citation`, `reasoning`, `text` and `claim` end in `answer` or `error`."""
        options: dict[str, Any] = {**body, "bank": bank}
        if options.pop("stream", False):
            return EventStream(_named(client.stream(**options)))
        return await client.ask(**options)

    return routes


def document_routes(guard: Guard) -> APIRouter:
    routes, client = (
        APIRouter(prefix="/v1/banks/{bank}", tags=["Documents"], dependencies=_STRICT),
        client_of(guard),
    )

    @routes.post("/documents")
    async def add_documents(bank: str, body: DocumentsBody, wait: bool = True, ttl: Ttl = None) -> Added:
        """Adds or replaces by id. Returns once questions can find them, or without `wait` once they are stored."""
        return await client.add(body["documents"], wait=wait, ttl=ttl, bank=bank)

    @routes.post("/memories")
    async def remember(bank: str, body: MemoriesBody, wait: bool = True) -> Remembered:
        """Keeps notes or turns for `user` alone, or without one for everybody."""
        options: dict[str, Any] = {**body}
        return Remembered(await client.remember(*options.pop("turns"), **options, wait=wait, bank=bank))

    @routes.delete("/memories")
    async def forget(bank: str, user: str) -> Deleted:
        """All of that user's."""
        return Deleted(await client.forget(user, bank=bank))

    @routes.post("/files")
    async def add_files(
        bank: str,
        file: list[UploadFile],
        name: Annotated[list[str] | None, Form(description="For each file, in place of its own name.")] = None,
        id_prefix: Annotated[str, Form(description="Goes before every id.")] = "",
        metadata: Annotated[str, Form(description="A JSON object, for every document.")] = "{}",
        text_column: Annotated[str, Form()] = Reading.text,
        id_column: Annotated[str, Form()] = Reading.id,
        title_column: Annotated[str, Form()] = Reading.title,
        metadata_column: Annotated[list[str] | None, Form()] = None,
        encoding: Annotated[str | None, Form(description="Of text files. Default: detected.")] = None,
        ocr: Annotated[bool, Form(description="Read scans and images, if the server can.")] = True,
        ignore: Annotated[bool, Form(description="Pass over a folder's dependencies and build output.")] = True,
        replace: Annotated[bool, Query(description="Replace documents whose ids another source holds.")] = False,
        dry_run: Annotated[bool, Query(description="Say what would change, and change nothing.")] = False,
        wait: bool = True,
        ttl: Ttl = None,
    ) -> Added:
        """Reads files as `msa add` does, with their names as ids. What can't be read is listed, and the rest added."""
        guard.require(api.SCOPE_WRITE, bank)  # Before the work of parsing them.
        reading = Reading(
            id=id_column,
            text=text_column,
            title=title_column,
            metadata_columns=tuple(metadata_column or ()),
            metadata=json_object(metadata, "'metadata'"),
            encoding=encoding,
            ocr=ocr,
            ignore=ignore,
        )
        names = name or list(map(file_name_of, file))
        if len(names) != len(file):
            raise BadParameter("name", "'name' must be given once for each file")
        upload = Upload([(own, part.file) for own, part in zip(names, file, strict=True)], reading, id_prefix)
        head = api.PutDocumentsRequest(bank=bank, background=not wait, ttl_seconds=ttl, dry_run=dry_run)
        return (await sourcing.add(guard, head, [upload], replace)).added([upload])

    @routes.get("/documents")
    async def list_documents(
        bank: str,
        limit: Annotated[int, Query(ge=1, le=limits.PAGE_DOCUMENTS)] = 100,
        after: int = 0,
        ids_only: bool = False,
        brief: Annotated[bool, Query(description="Leaves out the text.")] = False,
        filter: Annotated[str, Query(description="A JSON object, as in a search.")] = "{}",
        match: Annotated[str, Query(description="Text that the id or the title must hold.")] = "",
    ) -> Page:
        """In the order they were written. A page of long documents may hold fewer than `limit`."""
        matching = struct_of(json_object(filter, "'filter'"))
        with fitting("`after`"):
            request = api.ListDocumentsRequest(
                bank=bank, limit=limit, after=after, ids_only=ids_only, origins=brief, filter=matching, match=match
            )
        async with aclosing(guard.list_documents(request)) as pages:
            page = await anext(pages, api.ListDocumentsResponse(last=True))
        return Page([result_of(Document, document) for document in page.documents], None if page.last else page.cursor)

    @routes.get("/documents/{id:text}")
    async def get_document(bank: str, id: str) -> Document:
        return await client.get(id, bank=bank)

    @routes.get("/document")
    async def find_document(bank: str, id: str) -> Document:
        """For any id, even one such as `..` that clients won't leave in a path."""
        return await client.get(id, bank=bank)

    @routes.delete("/documents/{id:text}")
    async def delete_document(bank: str, id: str) -> Deleted:
        """Returns once no question can find it."""
        return Deleted(await client.delete(id, bank=bank))

    @routes.delete("/documents")
    async def delete_documents(
        bank: str, id: Annotated[list[str] | None, Query()] = None, filter: str | None = None
    ) -> Deleted:
        """By ids, or by a filter in JSON. If any id is unknown, none is deleted."""
        if not id and filter is None:
            raise BadParameter("id", "'id' is required, or else 'filter'")
        within = None if filter is None else json_object(filter, "'filter'")
        return Deleted(await client.delete(*id or (), filter=within, bank=bank))

    return routes


def bank_routes(guard: Guard, catalog: Database) -> APIRouter:
    routes, client = APIRouter(prefix="/v1", tags=["Banks"], dependencies=_STRICT), client_of(guard)

    @routes.get("/banks")
    async def list_banks() -> Banks:
        return Banks(await client.banks())

    @routes.post("/banks")
    async def create_bank(body: BankBody) -> Bank:
        """It is no error if one of that name already has these settings."""
        return await client.create_bank(body["name"], **body.get("settings", {}))

    @routes.get("/banks/{bank}")
    async def get_bank(bank: str) -> Bank:
        guard.require(api.SCOPE_READ, bank)
        if found := [known for known in await client.banks() if known.name == bank]:
            return found[0]
        raise NotFound(f"there is no bank {quoted(bank)}")

    @routes.delete("/banks/{bank}", status_code=204)
    async def delete_bank(bank: str, force: bool = False) -> None:
        """With all its documents. It takes `force` only if a document's id, such as `..`, resolves to this path."""
        guard.require(api.SCOPE_ADMIN, bank)
        if not force:
            await require_bank_is_meant(catalog, bank)
        await client.delete_bank(bank)

    @routes.get("/usage")
    async def usage(key: str = "", bank: str = "", since: str = "", until: str = "") -> Usages:
        """By day, key and bank. Days are as 2026-01-31, in UTC. Only an admin sees other keys'."""
        return Usages(await client.usage(key=key, bank=bank, since=since, until=until))

    @routes.get("/status")
    async def status() -> Status:
        """The nodes, the shards and the banks."""
        return await client.status()

    return routes


async def _named(events: Stream[Event]) -> Stream[bytes]:
    async with aclosing(events):
        async for happening in events:
            yield event(happening, type(happening).__name__.lower())
