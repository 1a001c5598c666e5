"""An adapted checkpoint's strategy: find the best passages, then answer from them or say that there are none."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.encoder_files import NONE
from msa_core.errors import InvalidArgument, Unavailable
from msa_core.routing import Hit, Reductions
from msa_core.rpc.services import Stream
from msa_server.gateway.answering.events import Cited, Event, Finish, Judged, Notice, Ranked, Routed
from msa_server.gateway.answering.found import Found
from msa_server.gateway.answering.meter import Usage
from msa_server.gateway.answering.modes import Modes
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.recalling import MEMORIES_SEEN, recalled
from msa_server.gateway.answering.replying import checked_reply, own_words, prompt_of
from msa_server.gateway.answering.retrieval import Retriever
from msa_server.gateway.answering.routing import AskedRouting, Routing
from msa_server.gateway.answering.run import Run
from msa_server.gateway.answering.summary import Summary
from msa_server.gateway.answering.view import View
from msa_server.gateway.catalog.bank_settings import BankSettings
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.nodes.requests import Prompt
from msa_server.gateway.text.intents import courtesy_reply, summary_request
from msa_server.gateway.text.model import ServedModel
from msa_server.gateway.text.templates import Passage

_TOP_K = 3
_REDUCTIONS = Reductions(head="mean", query="mean", chunk="max")
# Positions that passages leave free for the template and a short answer, for each earlier turn's frame,
# and for each passage's separator.
_SPARE_POSITIONS = 192
_TURN_POSITIONS = 6
_SEPARATOR_POSITIONS = 2
# For what a template says about calling tools.
_TOOLS_POSITIONS = 192
# A passage that scores so many logits less than the best one only distracts a small model.
RIVAL_LOGITS = 3.0
_LEAST_RELEVANCE = 0.5
_NOTHING_RELEVANT = "I found nothing in the documents that answers this."


class Adapted:
    def __init__(self, view: View, nodes: Dispatcher) -> None:
        self.view = view
        self._nodes = nodes

    @staticmethod
    def routing(asked: AskedRouting, checkpoint: Checkpoint, settings: BankSettings) -> Routing:
        if settings.lacks_encoders:
            raise Unavailable(
                "the bank is from an earlier release and must be encoded again; `msa status` says how it goes"
            )
        if asked.rerank and settings.reranker == NONE:
            raise InvalidArgument("the bank has no reranker; `msa reindex --reranker MODEL` gives it one")
        rerank = asked.rerank is not False and settings.reranker != NONE
        if asked.min_relevance and not rerank:
            raise InvalidArgument("min_relevance needs reranking, which is what measures it")
        if asked.highlight and not rerank:
            raise InvalidArgument("highlight needs an adapted checkpoint's reranking, which is what finds the sentence")
        return Routing(
            top_k=asked.top_k or _TOP_K,
            reductions=replace(_REDUCTIONS, **asked.reductions),
            rerank=rerank,
            highlight=rerank and not asked.selections if asked.highlight is None else asked.highlight,
        )

    def fitted(self, modes: Modes) -> Modes:
        return modes

    async def search(self, question: Question, count: int) -> Found:
        return await Retriever(self._nodes, self.view, question).retrieve(count)

    def opening_prompt(self, question: Question) -> Prompt:
        return self._prompt(question, [], thinking=False)

    async def answer(self, question: Question, run: Run) -> Stream[Event]:
        async with aclosing(await self._way_to_answer(question, run)) as events:
            async for event in events:
                yield event

    async def _way_to_answer(self, question: Question, run: Run) -> Stream[Event]:
        if self.view.given is not None or question.conversation.all_pictures:
            return self._from_passages(question, run)
        may_decline = self._min_relevance(run.modes) > 0 and not self._is_open(question, run.modes)
        if may_decline and run.modes.plain and (reply := courtesy_reply(question.text)):
            return own_words(reply, Finish.STOP, run)
        if self.view.bank.passages and (request := summary_request(question.text)):
            summary = Summary(self._nodes, self.view, question, run)
            if document := await summary.document_of(request):
                return summary.events(document)
            if may_decline and not request.subject:
                return summary.ask_which()
        return self._from_passages(question, run)

    async def _from_passages(self, question: Question, run: Run) -> Stream[Event]:
        retriever = Retriever(self._nodes, self.view, question)
        with run.meter.prefilling() as selecting:
            found = await self._find(retriever)
        run.meter.count_routing(len(found.rounds), selecting.prefill_seconds)
        for selections in found.rounds:
            yield Routed(selections)
        yield Ranked(found)
        if found.relevance is not None:
            yield Judged(found.relevance)

        rivals = [] if self._is_irrelevant(found, run.modes) else self._rivals(found)
        passages = await self._to_read(found, rivals)
        if passages or not self._is_irrelevant(found, run.modes) or self._is_open(question, run.modes):
            reply = self._reply(question, passages, retriever, run)
        else:
            reply = own_words(_NOTHING_RELEVANT, Finish.NOTHING_RELEVANT, run)
        async with aclosing(reply) as events:
            async for event in events:
                yield event

    async def _to_read(self, found: Found, rivals: list[int]) -> list[Passage]:
        """The best first."""
        known = await self.view.passages([hit.number for hit in found.hits])
        ranked = [known[hit.number] for hit in found.hits if hit.number in known]
        if self.view.given is not None:
            return ranked
        asked = self.view.scope.routing
        return recalled(ranked, rivals, found, is_lenient=asked.min_relevance is None)[: self.view.routing.top_k]

    async def _reply(self, question: Question, found: list[Passage], retriever: Retriever, run: Run) -> Stream[Event]:
        text_work = self.view.model.text_work
        characters = len(question.flattened) + sum(len(passage.text) for passage in found)
        room = _PromptRoom(self.view.model, question, run.meter.usage)
        passages = await text_work.run(
            lambda: [each for each in found if room.take(each.shown, len(found))], characters
        )
        if len(passages) < len(found):
            yield Notice(f"only {len(passages)} of the {len(found)} best passages fit the prompt")
        for passage in passages:
            yield Cited(passage)

        shown = list(passages)
        if passages and self.view.routing.highlight:
            with run.meter.prefilling():
                sentence = await retriever.best_sentence(passages[0])
            # The best passage comes last in the prompt, so its best sentence stands next to the question.
            again = f"\n\n{sentence}"
            if sentence and room.take(again, len(passages)):
                shown[0] = replace(passages[0], text=passages[0].text.rstrip() + again)

        prompt = await text_work.run(lambda: self._prompt(question, shown, run.modes.thinks), characters)
        async with aclosing(checked_reply(prompt, passages, run)) as events:
            async for event in events:
                yield event

    async def _find(self, retriever: Retriever) -> Found:
        if self.view.given is None:
            return await retriever.retrieve(max(self.view.routing.top_k, MEMORIES_SEEN))
        hits = [Hit(number, 0) for number in self.view.given_numbers]
        return Found(hits, [{0: hits}])

    def _is_irrelevant(self, found: Found, modes: Modes) -> bool:
        """Without reranking, any passage counts as relevant."""
        relevance = bool(found.hits) if found.relevance is None else found.relevance
        return self.view.given is None and relevance < self._min_relevance(modes)

    def _is_open(self, question: Question, modes: Modes) -> bool:
        """True if the model has something to say even without passages: it chats, sees, calls tools or has results."""
        is_chat = self.view.scope.user and self.view.scope.routing.min_relevance is None
        has_begun = any(turn.role != "system" for turn in question.conversation.later)
        return bool(is_chat or modes.tool_use or has_begun or question.conversation.all_pictures)

    def _rivals(self, found: Found) -> list[int]:
        """The passages that are worth reading."""
        hits = found.hits if self.view.given is not None else found.hits[: self.view.routing.top_k]
        if found.relevance is None or self.view.scope.routing.top_k is not None:
            return [hit.number for hit in hits]
        return [hit.number for hit in hits if hit.score >= found.hits[0].score - RIVAL_LOGITS]

    def _min_relevance(self, modes: Modes) -> float:
        asked = self.view.scope.routing
        if asked.min_relevance is not None:
            return asked.min_relevance
        # A caller who fixes the number of passages, or of tokens as a load test does, wants the model to run.
        if asked.top_k is not None or modes.ignore_eos:
            return 0
        return _LEAST_RELEVANCE

    def _prompt(self, question: Question, passages: Sequence[Passage], thinking: bool) -> Prompt:
        templates = self.view.model.templates
        parts = templates.answer_prompt(question.text, passages, question.conversation, thinking)
        images = templates.chat.located([*parts[0], *parts[1]], question.conversation)
        return replace(prompt_of(parts, self.view.bank.uuid), images=images)


class _PromptRoom:
    """The room for passages' text, under both the request's cap and the model's context."""

    def __init__(self, model: ServedModel, question: Question, usage: Usage) -> None:
        self._model = model
        self._question = question
        self._usage = usage

    @cached_property
    def _free(self) -> int:
        question = self._question
        conversation = question.conversation
        frames = _TURN_POSITIONS * (len(conversation.history) + len(conversation.later) + 2 * len(conversation.tools))
        asked = (
            len(self._model.tokenizer.ids(question.flattened)) + frames + _TOOLS_POSITIONS * bool(conversation.tools)
        )
        if pictures := self._model.templates.chat.pictures:
            asked += sum(len(pictures.pieces(picture)) for picture in conversation.all_pictures)
        return self._model.checkpoint.max_positions - asked - self._model.templates.added_tokens - _SPARE_POSITIONS

    def take(self, text: str, passages: int) -> bool:
        """Counts the text as injected if it fits a prompt that has so many passages."""
        injected = self._usage.injected_tokens + len(self._model.tokenizer.ids(text))
        if injected > min(self._question.max_injected_tokens, self._free - _SEPARATOR_POSITIONS * passages):
            return False
        self._usage.injected_tokens = injected
        return True
