"""The public document calls."""

import sys
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from sqlalchemy import Connection, Row

from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_core.runtime.precedence import Precedence
from msa_server import limits
from msa_server.gateway import monitoring
from msa_server.gateway.access.admission import Admission
from msa_server.gateway.access.confinement import admit, confinement
from msa_server.gateway.access.keyring import KEY, key_name
from msa_server.gateway.api.responses import citation_message
from msa_server.gateway.banks.drafting import Drafter
from msa_server.gateway.banks.filtering import Filters
from msa_server.gateway.catalog import banks, deleting, listing, reading, writing
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.filters import Filter, parse_filter
from msa_server.gateway.catalog.listing import Detail, Listing
from msa_server.gateway.catalog.rows import Author
from msa_server.gateway.catalog.writing import Bounds
from msa_server.gateway.changing.models import ServedModels
from msa_server.gateway.serving import Serving
from msa_server.messages import timestamp
from msa_server.metadata import plain
from msa_server.services import DEFAULT_BANK


class DocumentCalls:
    def __init__(
        self, catalog: Database, models: ServedModels, filters: Filters, writes: Admission, questions: Precedence
    ) -> None:
        self._catalog = catalog
        self._models = models
        self._filters = filters
        self._writes = writes
        self._questions = questions

    async def put_documents(self, requests: AsyncIterator[api.PutDocumentsRequest]) -> api.PutDocumentsResponse:
        with self._writes.admitting(), self._models.held():
            bank, first, outcome = await self._store(requests, Author(owner=key_name()))
            if not first.background and not first.dry_run:
                await self._await_visible(bank, outcome.version)
        return outcome

    async def put_corpus(self, requests: AsyncIterator[api.PutDocumentsRequest]) -> api.PutDocumentsResponse:
        """As `put_documents`, for a --corpus."""
        with self._models.held():
            bank, _, outcome = await self._store(requests, Author(preloaded=True))
            await self._await_visible(bank, outcome.version)
        return outcome

    async def corpus_sources(self, name: str) -> set[str]:
        bank = await self._catalog.read(banks.find, name)
        return await self._catalog.read(reading.corpus_sources, bank) if bank else set()

    async def get_document(self, request: api.GetDocumentRequest) -> api.GetDocumentResponse:
        bank = await self._models.current.directory.bank(request.bank)
        document, numbers = await self._catalog.read(reading.document, bank, request.id, confinement())
        return api.GetDocumentResponse(document=document, numbers=numbers)

    async def list_documents(self, request: api.ListDocumentsRequest) -> Stream[api.ListDocumentsResponse]:
        bank, after = await self._models.current.directory.bank(request.bank), request.after
        left = limits.require_between("limit", request.limit, 0, limits.BATCH) or sys.maxsize
        wanted = await self._listing_of(bank, request)
        only_ids = replace(wanted, detail=Detail.IDS)
        more = True
        while left and more:
            rows, more = await self._catalog.read(_page, bank, after, wanted)
            if not rows:
                return
            sent, later = rows[:left], rows[left:]
            after, left = sent[-1].version, left - len(sent)
            documents = map((only_ids if request.passages else wanted).message_of, sent)
            page = api.ListDocumentsResponse(documents=documents, cursor=after, last=not (later or more))
            if request.passages:
                passages = await self._catalog.read(reading.passages_of, bank, [row.id for row in sent])
                page.passages.extend(map(citation_message, passages))
            yield page

    async def delete_documents(self, request: api.DeleteDocumentsRequest) -> api.DeleteDocumentsResponse:
        limits.require_between("the number of ids", len(request.ids), 0, limits.BATCH)
        if request.HasField("filter") and (request.ids or not request.filter.fields):
            raise InvalidArgument("a delete takes either ids, or a filter that isn't empty")
        with self._writes.admitting(), self._models.held():
            bank = await self._models.current.directory.bank(request.bank)
            if request.HasField("filter"):
                filter = parse_filter(plain(request.filter))
                if not bank.uuid:
                    return api.DeleteDocumentsResponse()
                deletion = await self._catalog.write(bank.name, deleting.by_filter, bank, filter)
            else:
                ids = list(dict.fromkeys(request.ids))
                deletion = await self._catalog.write(bank.name, deleting.by_ids, bank, ids, confinement())
            self._models.wake()
            if not request.background:
                await self._await_visible(deletion.bank, deletion.version)
        return api.DeleteDocumentsResponse(deleted=deletion.documents)

    async def _listing_of(self, bank: Bank, request: api.ListDocumentsRequest) -> Listing:
        limits.require_between("the number of files", len(request.files), 0, limits.LISTED_FILES)
        limits.require_short("match", request.match, limits.NAME_CHARACTERS)
        detail = Detail.IDS if request.ids_only else Detail.ORIGINS if request.origins else Detail.WHOLE
        return Listing(
            # Passages are as large as their documents, so their pages are cut by the documents' size.
            detail=Detail.WHOLE if request.passages else detail,
            source=request.source if request.HasField("source") else None,
            files=list(request.files),
            match=request.match.casefold(),
            allowed=await self._filters.allowed(bank, plain(request.filter)),
        )

    async def _await_visible(self, bank: Bank, version: int) -> None:
        serving = self._models.holder_of(bank) or self._models.current
        with serving.held():
            await serving.indexer.wait(bank, version)

    async def _store(
        self, requests: AsyncIterator[api.PutDocumentsRequest], author: Author
    ) -> tuple[Bank, api.PutDocumentsRequest, api.PutDocumentsResponse]:
        request = first = await anext(requests, None)
        if first is None:
            raise InvalidArgument("PutDocuments needs at least one message")
        models, name, settings = self._models, first.bank or DEFAULT_BANK, first.settings
        ttl = limits.require_ttl(first.ttl_seconds) if first.HasField("ttl_seconds") else None
        if first.dry_run:
            bank = await models.current.directory.bank_or_empty(name)
        else:
            bank = await models.writing(name, lambda serving: serving.directory.create(name, settings))
        outcome = api.PutDocumentsResponse()
        while request is not None:
            limits.require_between("the documents in a message", len(request.documents), 0, limits.BATCH)
            await models.current.model.text_work.run(partial(_complete, request.documents, ttl, confinement()))
            if first.dry_run:
                part, _ = await self._catalog.read(writing.preview, bank, request.documents, confinement())
            else:
                bank, part = await models.writing(name, partial(self._put, bank, request.documents, author))
                models.wake()
            outcome.added += part.added
            outcome.replaced += part.replaced
            outcome.unchanged += part.unchanged
            outcome.conflicts.extend(part.conflicts)
            outcome.version = part.version
            request = await anext(requests, None)
        monitoring.note(added=outcome.added, replaced=outcome.replaced, unchanged=outcome.unchanged)
        return bank, first, outcome

    async def _put(
        self, bank: Bank, documents: Sequence[api.Document], author: Author, serving: Serving
    ) -> tuple[Bank, api.PutDocumentsResponse]:
        bank = await self._catalog.read(banks.current, bank)
        serving.directory.require_served(bank)
        _, texts = await self._catalog.read(writing.preview, bank, documents, confinement())
        drafter = Drafter(serving.model)
        await drafter.draft_ahead(bank, texts, self._questions)
        bounds = Bounds(key.storage_quota if (key := KEY.get()) else 0, confinement())
        return await self._catalog.write(bank.name, writing.put, bank, documents, drafter.split, author, bounds)


def _complete(documents: Sequence[api.Document], ttl_seconds: float | None, within: Filter | None) -> None:
    """Gives each what its call and its key imply, and checks it."""
    expires = timestamp(time.time() + ttl_seconds) if ttl_seconds else None
    for document in documents:
        if expires and not document.HasField("expires"):
            document.expires.CopyFrom(expires)
        if within:
            admit(document, within)
        limits.require_document(document)


def _page(db: Connection, bank: Bank, after: int, wanted: Listing) -> tuple[list[Row[Any]], bool]:
    """Some rows, and whether more follow them. A listing whose bank has gone must fail, and not just end."""
    rows = listing.page(db, banks.again(db, bank), after, wanted) if bank.uuid else []
    return rows, bool(rows and listing.page(db, bank, rows[-1].version, replace(wanted, detail=Detail.IDS), 1))
