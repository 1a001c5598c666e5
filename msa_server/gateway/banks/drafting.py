"""Turns documents into the passages that a bank will store."""

import asyncio
import math
from collections.abc import Iterable, Iterator

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api
from msa_core.runtime.precedence import Precedence
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.rows import Draft, outline_of, place_in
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
        if known == document and limit == bank.settings.passage_tokens:
            # Another write may have come between, and taken the numbers that were expected.
            return drafts if expected == first else self._counted(bank, document, first, drafts)
        outline = outline_of(document)
        pieces = split_pages(
            document.text, document.page_starts, outline, bank.settings.passage_tokens, self._templates.tokenizer
        )
        drafts = [Draft(text, start, page, place_in(document, outline, start, text)) for start, page, text in pieces]
        return self._counted(bank, document, first, drafts)

    def _counted(self, bank: Bank, document: api.Document, first: int, drafts: list[Draft]) -> list[Draft]:
        return [self._with_size(bank, document, number, draft) for number, draft in enumerate(drafts, first)]

    def _with_size(self, bank: Bank, document: api.Document, number: int, draft: Draft) -> Draft:
        checkpoint = self._checkpoint
        tokens = len(self._templates.passage(number, titled(document.title, draft.place, draft.text)))
        if tokens > checkpoint.max_positions:
            raise InvalidArgument(
                f"the document {quoted(document.id)} has a passage of {tokens} tokens, and the model's limit is "
                f"{checkpoint.max_positions}; use a bank that splits documents"
            )
        return draft._replace(tokens=tokens, chunks=math.ceil(tokens / bank.settings.chunk_tokens(checkpoint)))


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
