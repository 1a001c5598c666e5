"""Summarises one whole document. One that doesn't fit a prompt is summarised in parts, and then those summaries are."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing

from msa_core.errors import InvalidArgument, quoted
from msa_core.routing import Hit
from msa_core.rpc.services import Stream
from msa_core.runtime.tasks import all_of
from msa_server.gateway.answering.events import Cited, Event, Finish, Notice, Routed
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.replying import checked_reply, own_words, prompt_of
from msa_server.gateway.answering.retrieval import Retriever
from msa_server.gateway.answering.run import Run
from msa_server.gateway.answering.view import View
from msa_server.gateway.catalog import naming, reading
from msa_server.gateway.catalog.labels import allows
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.text.intents import SummaryRequest
from msa_server.gateway.text.splitting import split

# A small model loses its way in a longer text.
_PART_TOKENS = 2048
# A part's summary is at most this much shorter than a part, so that each level has far fewer.
_SHRINKING = 16
_MOST_PASSAGES = 1024
_PARTS_AT_ONCE = 4
_LEAST_RELEVANCE = 0.5
_WHICH = "Which document? Give its name or its title."


class Summary:
    def __init__(self, nodes: Dispatcher, view: View, question: Question, run: Run) -> None:
        self._nodes = nodes
        self._view = view
        self._question = question
        self._run = run

    async def document_of(self, request: SummaryRequest) -> str | None:
        """The id of the one that is named, or the only one, or the one that is spoken of. None if there is none."""
        view = self._view
        if named := await view.catalog.read(naming.document_named_in, view.bank, request.rest, view.allowed):
            return named
        if not request.is_of_document:
            return None
        if only := await view.catalog.read(naming.only_document, view.bank, view.allowed):
            return only
        earlier = [turn.text for turn in self._question.conversation.history if turn.role == "user"]
        subject = request.subject or "".join(earlier[-1:])
        if not subject.strip():
            return None
        found = await Retriever(self._nodes, view, Question(subject, max_rounds=1)).retrieve(1)
        if found.relevance is not None and found.relevance < _LEAST_RELEVANCE:
            return None
        passages = await view.passages([hit.number for hit in found.hits])
        return next((passage.document_id for passage in passages.values()), None)

    def ask_which(self) -> Stream[Event]:
        return own_words(_WHICH, Finish.NOTHING_RELEVANT, self._run)

    async def events(self, document: str) -> Stream[Event]:
        view = self._view
        question = self._question
        stored = await view.catalog.read(reading.passages_of, view.bank, [document], _MOST_PASSAGES + 1)
        passages = [passage for passage in stored if allows(view.allowed, passage.number)]
        if len(stored) > _MOST_PASSAGES:
            raise InvalidArgument(f"{quoted(document)} is too long to summarise: over {_MOST_PASSAGES} passages")
        yield Routed({0: [Hit(passage.number, 0) for passage in passages]})
        for passage in passages:
            yield Cited(passage)

        text = "".join([f"{passage.title}\n" for passage in passages[:1]] + [passage.text for passage in passages])
        parts = await self._parts_of(text)
        self._run.meter.usage.injected_tokens = len(
            await view.model.text_work.run(lambda: view.model.tokenizer.ids(text))
        )
        if len(parts) > 1:
            yield Notice(f"reading {quoted(document)} in {len(parts)} parts")
        while len(parts) > 1:
            parts = await self._parts_of("\n\n".join(await self._summaries(parts)))

        turn = f"{parts[0].strip()}\n\nThat is the whole document. {question.text}"
        chat = await view.model.text_work.run(
            lambda: view.model.templates.chat_prompt(turn, question.conversation, self._run.modes.thinks)
        )
        async with aclosing(checked_reply(prompt_of(chat, view.bank.uuid), passages, self._run)) as events:
            async for event in events:
                yield event

    @property
    def _part_tokens(self) -> int:
        """`max_injected_tokens` bounds each prompt, and not their sum."""
        half = self._view.model.checkpoint.max_positions // 2
        return max(4 * _SHRINKING, min(_PART_TOKENS, half, self._question.max_injected_tokens))

    async def _parts_of(self, text: str) -> list[str]:
        model = self._view.model
        return await model.text_work.run(lambda: list(split(text, self._part_tokens, model.tokenizer)))

    async def _summaries(self, parts: Sequence[str]) -> list[str]:
        slots = asyncio.Semaphore(_PARTS_AT_ONCE)

        async def summarise(part: str) -> str:
            async with slots:
                chat = self._view.model.templates.chat_prompt(f"{part.strip()}\n\nSummarise the text above briefly.")
                return await self._run.aside(prompt_of(chat, self._view.bank.uuid), self._part_tokens // _SHRINKING)

        return await all_of(map(summarise, parts))
