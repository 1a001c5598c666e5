"""The public document calls."""

import sys
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Any

from sqlalchemy import Connection, Row

from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_core.runtime.precedence import Precedence
from msa_server import limits
from msa_server.gateway.access.admission import Admission
from msa_server.gateway.api.responses import citation_message
from msa_server.gateway.banks.directory import BankDirectory
from msa_server.gateway.banks.drafting import Drafter
from msa_server.gateway.banks.filtering import Filters
from msa_server.gateway.catalog import banks, listing, reading, writing
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.listing import Detail, Listing
from msa_server.gateway.indexing.indexer import Indexer
from msa_server.gateway.text.model import ServedModel
from msa_server.metadata import plain
from msa_server.services import DEFAULT_BANK


class DocumentCalls:
    def __init__(
        self,
        catalog: Database,
        directory: BankDirectory,
        model: ServedModel,
        filters: Filters,
        indexer: Indexer,
        writes: Admission,
        questions: Precedence,
    ) -> None:
        self._catalog = catalog
        self._directory = directory
        self._model = model
        self._filters = filters
        self._indexer = indexer
        self._writes = writes
        self._questions = questions

    async def put_documents(self, requests: AsyncIterator[api.PutDocumentsRequest]) -> api.PutDocumentsResponse:
        with self._writes.admitting():
            bank, first, outcome = await self._store(requests, preloaded=False)
            if not first.background and not first.dry_run:
                await self._indexer.wait(bank, outcome.version)
        return outcome

    async def put_corpus(self, requests: AsyncIterator[api.PutDocumentsRequest]) -> api.PutDocumentsResponse:
        """As `put_documents`, for a --corpus."""
        bank, _, outcome = await self._store(requests, preloaded=True)
        await self._indexer.wait(bank, outcome.version)
        return outcome

    async def corpus_sources(self, name: str) -> set[str]:
        bank = await self._catalog.read(banks.find, name)
        return await self._catalog.read(reading.corpus_sources, bank) if bank else set()

    async def get_document(self, request: api.GetDocumentRequest) -> api.GetDocumentResponse:
        bank = await self._directory.bank(request.bank)
        document, numbers = await self._catalog.read(reading.document, bank, request.id)
        return api.GetDocumentResponse(document=document, numbers=numbers)

    async def list_documents(self, request: api.ListDocumentsRequest) -> Stream[api.ListDocumentsResponse]:
        bank, after = await self._directory.bank(request.bank), request.after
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
        with self._writes.admitting():
            bank, ids = await self._directory.bank(request.bank), list(dict.fromkeys(request.ids))
            bank, version = await self._catalog.write(bank.name, writing.delete, bank, ids)
            self._indexer.rounds.wake()
            if not request.background:
                await self._indexer.wait(bank, version)
        return api.DeleteDocumentsResponse(deleted=len(ids))

    async def _listing_of(self, bank: Bank, request: api.ListDocumentsRequest) -> Listing:
        limits.require_between("the number of files", len(request.files), 0, limits.LISTED_FILES)
        detail = Detail.IDS if request.ids_only else Detail.ORIGINS if request.origins else Detail.WHOLE
        return Listing(
            # Passages are as large as their documents, so their pages are cut by the documents' size.
            detail=Detail.WHOLE if request.passages else detail,
            source=request.source if request.HasField("source") else None,
            files=list(request.files),
            allowed=await self._filters.allowed(bank, plain(request.filter)),
        )

    async def _store(
        self, requests: AsyncIterator[api.PutDocumentsRequest], preloaded: bool
    ) -> tuple[Bank, api.PutDocumentsRequest, api.PutDocumentsResponse]:
        request = first = await anext(requests, None)
        if first is None:
            raise InvalidArgument("PutDocuments needs at least one message")
        if first.dry_run:
            bank = await self._directory.bank_or_empty(first.bank or DEFAULT_BANK)
        else:
            bank = await self._directory.create(first.bank, first.settings)
        catalog, outcome = self._catalog, api.PutDocumentsResponse()
        while request is not None:
            limits.require_between("the documents in a message", len(request.documents), 0, limits.BATCH)
            await self._model.text_work.run(partial(_require_documents, request))
            part, texts = await catalog.read(writing.preview, bank, request.documents)
            if not first.dry_run:
                drafter = Drafter(self._model)
                await drafter.draft_ahead(await catalog.read(banks.current, bank), texts, self._questions)
                bank, part = await catalog.write(
                    bank.name, writing.put, bank, request.documents, drafter.split, preloaded
                )
                self._indexer.rounds.wake()
            outcome.added += part.added
            outcome.replaced += part.replaced
            outcome.unchanged += part.unchanged
            outcome.conflicts.extend(part.conflicts)
            outcome.version = part.version
            request = await anext(requests, None)
        return bank, first, outcome


def _require_documents(request: api.PutDocumentsRequest) -> None:
    for document in request.documents:
        limits.require_document(document)


def _page(db: Connection, bank: Bank, after: int, wanted: Listing) -> tuple[list[Row[Any]], bool]:
    """Some rows, and whether more follow them. A listing whose bank has gone must fail, and not just end."""
    rows = listing.page(db, banks.again(db, bank), after, wanted) if bank.uuid else []
    return rows, bool(rows and listing.page(db, bank, rows[-1].version, replace(wanted, detail=Detail.IDS), 1))
