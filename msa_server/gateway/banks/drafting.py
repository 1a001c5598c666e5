"""Turns documents into the passages that a bank will store."""

import asyncio
from collections.abc import Iterable, Iterator

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api
from msa_core.runtime.precedence import Precedence
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.rows import Draft
from msa_server.gateway.text.model import ServedModel
from msa_server.gateway.text.splitting import split_pages
from msa_server.gateway.text.templates import titled

# Tokenising takes a core, and the interpreter's lock, from the questions. It goes in bursts, with a wait before each.
_BURST_BYTES = 32 << 10
_PATIENCE_SECONDS = 0.2


class Drafter:
    """Lives for one write. What it drafts ahead keeps the catalog's one writer from having to."""

    def __init__(self, model: ServedModel) -> None:
        self._checkpoint = model.checkpoint
        self._templates = model.templates
        # By id: the document, the passage limit and first number that it was drafted for, and the drafts.
        self._ahead: dict[str, tuple[api.Document, int, int, list[Draft]]] = {}

    async def draft_ahead(self, bank: Bank, documents: Iterable[api.Document], questions: Precedence) -> None:
        def draft(burst: list[api.Document], first: int) -> int:
            for document in burst:
                drafts = self.split(bank, document, first)
                self._ahead[document.id] = (document, bank.settings.passage_tokens, first, drafts)
                first += len(drafts)
            return first

        number = bank.next_number
        for burst in _bursts(documents):
            await questions.give_way(_PATIENCE_SECONDS)
            number = await asyncio.to_thread(draft, burst, number)

    def split(self, bank: Bank, document: api.Document, first: int) -> list[Draft]:
        """Its passages, numbered from `first`. A number is part of what is encoded, so it counts for tokens."""
        known, limit, expected, drafts = self._ahead.get(document.id, (None, 0, 0, []))
        pieces: Iterable[tuple[int, int | None, str]]
        if known != document or limit != bank.settings.passage_tokens:
            limit = bank.settings.passage_tokens
            pieces = split_pages(document.text, document.page_starts, limit, self._templates.tokenizer)
        elif expected != first:  # Another write came between.
            pieces = ((draft.start, draft.page, draft.text) for draft in drafts)
        else:
            return drafts
        return [self._draft(bank, document, number, *piece) for number, piece in enumerate(pieces, first)]

    def _draft(self, bank: Bank, document: api.Document, number: int, start: int, page: int | None, text: str) -> Draft:
        tokens, checkpoint = len(self._templates.passage(number, titled(document.title, text))), self._checkpoint
        if tokens > checkpoint.max_positions:
            raise InvalidArgument(
                f"the document {quoted(document.id)} has a passage of {tokens} tokens, and the model's limit is "
                f"{checkpoint.max_positions}; use a bank that splits documents"
            )
        return Draft(text, start, page, tokens, -(-tokens // bank.settings.chunk_tokens(checkpoint)))


def _bursts(documents: Iterable[api.Document]) -> Iterator[list[api.Document]]:
    burst, size = [], 0
    for document in documents:
        burst.append(document)
        size += document.ByteSize()
        if size >= _BURST_BYTES:
            yield burst
            burst, size = [], 0
    if burst:
        yield burst
