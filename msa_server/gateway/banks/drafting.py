"""Turns documents into the passages that a bank will store."""

import math
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api
from msa_core.runtime.precedence import Precedence
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.rows import Draft, outline_of, place_in
from msa_server.gateway.text.model import ServedModel
from msa_server.gateway.text.splitting import split_pages
from msa_server.gateway.text.templates import titled
from msa_server.gateway.text.tokenizer import WINDOW_CHARACTERS

# Tokenising takes a core, and the interpreter's lock, from the questions. It goes in bursts, with a wait before each.
_BURST_CHARACTERS = 32 << 10
_PATIENCE_SECONDS = 0.2


class _Drafted(NamedTuple):
    document: api.Document
    # The passage limit, and the first number, that it was drafted for.
    limit: int
    first: int
    drafts: list[Draft]


class Drafter:
    """Lives for one write. What it drafts ahead needn't be drafted while other writers wait."""

    def __init__(self, model: ServedModel) -> None:
        self._checkpoint = model.checkpoint
        self._templates = model.templates
        self._text_work = model.text_work
        self._ahead: dict[str, _Drafted] = {}

    async def draft_ahead(
        self, bank: Bank, documents: Iterable[api.Document], questions: Precedence | None = None
    ) -> None:
        drafts = self._draft_all(bank, documents)

        def burst() -> bool:
            """False once there are no more."""
            return any(size >= _BURST_CHARACTERS for size in accumulate(len(draft.text) for draft in drafts))

        has_more = True
        while has_more:
            if questions:
                await questions.give_way(_PATIENCE_SECONDS)
            has_more = await self._text_work.run(burst)

    def split(self, bank: Bank, document: api.Document, first: int) -> list[Draft]:
        """Its passages, numbered from `first`. A number is part of what is encoded, so it counts for tokens."""
        ahead = self._ahead.get(document.id)
        if not ahead or ahead.document != document or ahead.limit != bank.settings.passage_tokens:
            return list(self._drafts(bank, document, first))
        if ahead.first == first:
            return ahead.drafts
        # Another write has come between, and taken the numbers that were expected.
        tokens = self._templates.number_tokens
        return [
            self._sized(bank, document, draft, draft.tokens + tokens(first + index) - tokens(ahead.first + index))
            for index, draft in enumerate(ahead.drafts)
        ]

    def _draft_all(self, bank: Bank, documents: Iterable[api.Document]) -> Iterator[Draft]:
        first = bank.next_number
        for document in documents:
            drafts = []
            for draft in self._drafts(bank, document, first):
                drafts.append(draft)
                yield draft
            self._ahead[document.id] = _Drafted(document, bank.settings.passage_tokens, first, drafts)
            first += len(drafts)

    def _drafts(self, bank: Bank, document: api.Document, first: int) -> Iterator[Draft]:
        tokenizer = self._templates.tokenizer
        outline = outline_of(document)
        pieces = split_pages(document.text, document.page_starts, outline, bank.settings.passage_tokens, tokenizer)
        for number, (start, page, text) in enumerate(pieces, first):
            place = place_in(document, outline, start, text)
            if len(text) > WINDOW_CHARACTERS and tokenizer.clearly_exceeds(text, self._checkpoint.max_positions):
                raise self._too_long(document)
            tokens = len(self._templates.passage(number, titled(document.title, place, text)))
            yield self._sized(bank, document, Draft(text, start, page, place), tokens)

    def _sized(self, bank: Bank, document: api.Document, draft: Draft, tokens: int) -> Draft:
        if tokens > self._checkpoint.max_positions:
            raise self._too_long(document)
        return draft._replace(tokens=tokens, chunks=math.ceil(tokens / bank.settings.chunk_tokens(self._checkpoint)))

    def _too_long(self, document: api.Document) -> InvalidArgument:
        return InvalidArgument(
            f"the document {quoted(document.id)} has a passage of too many tokens: the model's limit is "
            f"{self._checkpoint.max_positions}; use a bank that splits documents"
        )
