"""The public document calls."""

import sys
from collections.abc import AsyncIterator, Callable
from typing import Any

from sqlalchemy import Connection, Row

from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_server import limits
from msa_server.gateway.admission import Admission
from msa_server.gateway.answering.view import citation_of
from msa_server.gateway.bank_calls import BankCalls
from msa_server.gateway.catalog import banks, reading, writing
from msa_server.gateway.catalog.banks import Bank
from msa_server.services import DEFAULT_BANK


class Documents(BankCalls):
    _writes: Admission

    async def put_documents(self, requests: AsyncIterator[api.PutDocumentsRequest]) -> api.PutDocumentsResponse:
        with self._writes.admitting():
            bank, first, outcome = await self._store(requests, preloaded=False)
            if not first.background and not first.dry_run:
                await self._indexer.wait(bank, outcome.version)
        return outcome

    async def preload(
        self, requests: AsyncIterator[api.PutDocumentsRequest], source: str, gone: Callable[[str], bool]
    ) -> api.PutDocumentsResponse:
        """Makes the bank follow a --corpus: puts its documents, and deletes the `gone` ones that it had before."""
        bank, _, outcome = await self._store(requests, preloaded=True)
        catalog = self.context.catalog
        if ids := list(filter(gone, await catalog.read(reading.preloaded_ids, bank, source))):
            bank, outcome.version = await catalog.write(writing.delete, bank, ids)
        await self._indexer.wait(bank, outcome.version)
        return outcome

    async def get_document(self, request: api.GetDocumentRequest) -> api.GetDocumentResponse:
        bank = await self.context.bank(request.bank)
        document, numbers = await self.context.catalog.read(reading.document, bank, request.id)
        return api.GetDocumentResponse(document=document, numbers=numbers)

    async def list_documents(self, request: api.ListDocumentsRequest) -> Stream[api.ListDocumentsResponse]:
        bank, after = await self.context.bank(request.bank), request.after
        left = limits.require_between("limit", request.limit, 0, limits.BATCH) or sys.maxsize
        source = request.source if request.HasField("source") else None
        # Passages are as large as their documents, so their pages are cut by the documents' size.
        bare, ids_only = request.ids_only or request.passages, request.ids_only and not request.passages
        while left and (rows := await self.context.catalog.read(_page, bank, after, source, ids_only)):
            sent, later = rows[:left], rows[left:]
            after, left = sent[-1].version, left - len(sent)
            more = bool(later) or await self.context.catalog.read(reading.any_after, bank, after, source)
            documents = (api.Document(id=row.id) if bare else reading.document_of(row) for row in sent)
            page = api.ListDocumentsResponse(documents=documents, cursor=after, last=not more)
            if request.passages:
                passages = await self.context.catalog.read(reading.passages_of, bank, [row.id for row in sent])
                page.passages.extend(map(citation_of, passages))
            yield page

    async def delete_documents(self, request: api.DeleteDocumentsRequest) -> api.DeleteDocumentsResponse:
        limits.require_between("the number of ids", len(request.ids), 0, limits.BATCH)
        with self._writes.admitting():
            bank, ids = await self.context.bank(request.bank), list(dict.fromkeys(request.ids))
            await self._indexer.wait(*await self.context.catalog.write(writing.delete, bank, ids))
        return api.DeleteDocumentsResponse(deleted=len(ids))

    async def _store(
        self, requests: AsyncIterator[api.PutDocumentsRequest], preloaded: bool
    ) -> tuple[Bank, api.PutDocumentsRequest, api.PutDocumentsResponse]:
        request = first = await anext(requests, None)
        if first is None:
            raise InvalidArgument("PutDocuments needs at least one message")
        bank = await (self._existing(first) if first.dry_run else self._create(first.bank, first.settings))
        catalog, outcome = self.context.catalog, api.PutDocumentsResponse()
        with self._indexer.loading(bank):
            while request is not None:
                limits.require_between("the documents in a message", len(request.documents), 0, limits.BATCH)
                for document in request.documents:
                    limits.require_document(document)
                part, texts = await catalog.read(writing.preview, bank, request.documents, preloaded)
                if not first.dry_run:
                    drafter = self.context.drafter()
                    await drafter.draft_ahead(await catalog.read(banks.current, bank), texts, self.context.questions)
                    bank, part = await catalog.write(writing.put, bank, request.documents, drafter.split, preloaded)
                    self._indexer.rounds.wake()
                outcome.added += part.added
                outcome.replaced += part.replaced
                outcome.unchanged += part.unchanged
                outcome.conflicts.extend(part.conflicts)
                outcome.version = part.version
                request = await anext(requests, None)
        return bank, first, outcome

    async def _existing(self, request: api.PutDocumentsRequest) -> Bank:
        name = request.bank or DEFAULT_BANK
        return await self.context.catalog.read(banks.find, name) or self.context.empty_bank(name)


def _page(db: Connection, bank: Bank, after: int, source: str | None, ids_only: bool) -> list[Row[Any]]:
    """A listing whose bank has gone must fail, and not just end."""
    return reading.page(db, banks.again(db, bank), after, source, ids_only) if bank.uuid else []
