"""The public document calls."""

from collections.abc import AsyncIterator, Callable
from functools import partial

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_server import limits
from msa_server.gateway.bank_calls import BankCalls
from msa_server.gateway.catalog import banks, reading, writing
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.text.splitting import split_pages
from msa_server.gateway.text.templates import titled
from msa_server.services import DEFAULT_BANK


class Documents(BankCalls):
    async def put_documents(self, requests: AsyncIterator[api.PutDocumentsRequest]) -> api.PutDocumentsResponse:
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
            outcome.version = await catalog.write(writing.delete, bank, ids)
        await self._indexer.wait(bank, outcome.version)
        return outcome

    async def get_document(self, request: api.GetDocumentRequest) -> api.GetDocumentResponse:
        bank = await self.context.bank(request.bank)
        document, numbers = await self.context.catalog.read(reading.document, bank, request.id)
        return api.GetDocumentResponse(document=document, numbers=numbers)

    async def list_documents(self, request: api.ListDocumentsRequest) -> Stream[api.ListDocumentsResponse]:
        bank, after = await self.context.bank(request.bank), 0
        while True:
            documents, after = await self.context.catalog.read(reading.page, bank, after, request)
            if not documents:
                return
            yield api.ListDocumentsResponse(documents=documents)

    async def delete_documents(self, request: api.DeleteDocumentsRequest) -> api.DeleteDocumentsResponse:
        bank, ids = await self.context.bank(request.bank), list(dict.fromkeys(request.ids))
        await self._indexer.wait(bank, await self.context.catalog.write(writing.delete, bank, ids))
        return api.DeleteDocumentsResponse(deleted=len(ids))

    async def _store(
        self, requests: AsyncIterator[api.PutDocumentsRequest], preloaded: bool
    ) -> tuple[Bank, api.PutDocumentsRequest, api.PutDocumentsResponse]:
        request = first = await anext(requests, None)
        if first is None:
            raise InvalidArgument("PutDocuments needs at least one message")
        bank = await (self._existing(first) if first.dry_run else self._create(first.bank, first.settings))
        catalog, outcome = self.context.catalog, api.PutDocumentsResponse()
        splitter, shards = partial(self._split, bank), self.context.cluster.shard_count
        with self._indexer.loading(bank):
            while request is not None:
                for document in request.documents:
                    limits.require_document(document)
                if first.dry_run:
                    part = await catalog.read(writing.preview, bank, request.documents)
                else:
                    part = await catalog.write(writing.put, bank, request.documents, splitter, shards, preloaded)
                    self._indexer.wake()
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

    def _split(self, bank: Bank, document: api.Document, first_number: int) -> list[writing.Draft]:
        checkpoint, drafts = self.context.checkpoint, []
        pieces = split_pages(document.text, document.page_starts, bank.settings.passage_tokens, self.context.tokenizer)
        for number, (start, page, text) in enumerate(pieces, first_number):
            tokens = len(self.context.templates.passage(number, titled(document.title, text)))
            if tokens > checkpoint.max_positions:
                raise InvalidArgument(
                    f"the document {quoted(document.id)} has a passage of {tokens} tokens, and the model's limit is "
                    f"{checkpoint.max_positions}; use a bank that splits documents"
                )
            drafts.append(writing.Draft(text, start, page, tokens, -(-tokens // checkpoint.chunk_tokens)))
        return drafts
