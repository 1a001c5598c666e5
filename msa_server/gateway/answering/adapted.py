"""An adapted checkpoint's strategy: find the best passages, then answer from them or say that there are none."""

import math
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace

from msa_core.checkpoint import Checkpoint
from msa_core.errors import InvalidArgument
from msa_core.routing import Hit, Reductions, Selections
from msa_core.rpc.services import Stream
from msa_server.gateway.answering.events import Cited, Delta, Event, Finish, Finished, Notice, Routed
from msa_server.gateway.answering.meter import Usage
from msa_server.gateway.answering.modes import Modes
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.ranking import Found
from msa_server.gateway.answering.retrieval import Retriever
from msa_server.gateway.answering.routing import AskedRouting, Routing
from msa_server.gateway.answering.run import Run
from msa_server.gateway.answering.view import View
from msa_server.gateway.answering.writing import Writing
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.nodes.requests import Prompt, Urgency
from msa_server.gateway.text.model import ServedModel
from msa_server.gateway.text.templates import Passage

_TOP_K = 3
_REDUCTIONS = Reductions(head="mean", query="mean", chunk="max")
# Positions that passages leave free for the template and a short answer, for each earlier turn's frame,
# and for each passage's separator.
_SPARE_POSITIONS = 192
_TURN_POSITIONS = 6
_SEPARATOR_POSITIONS = 2
# A passage scoring less than this share of the best one's only distracts a small model.
_RIVAL_SHARE = 0.8
# The more passages there are, the more of any question one of them has by chance.
_RELEVANCE_PER_DOUBLING = 0.032
_RELEVANCE_BOUNDS = (0.1, 0.25)
_NOTHING_RELEVANT = "I found nothing in the documents that answers this."


class Adapted:
    def __init__(self, view: View, nodes: Dispatcher) -> None:
        self.view = view
        self._nodes = nodes

    @staticmethod
    def routing(asked: AskedRouting, checkpoint: Checkpoint) -> Routing:
        """It has no position gap: an ordinary model reads one as missing words, and answers worse."""
        rerank = asked.rerank is not False
        if asked.min_relevance and not rerank:
            raise InvalidArgument("min_relevance needs reranking, which is what measures it")
        can_highlight = rerank and not asked.selections
        if asked.highlight and not can_highlight:
            raise InvalidArgument("highlight needs an adapted checkpoint's reranking, which is what finds the sentence")
        return Routing(
            top_k=asked.top_k or _TOP_K,
            reductions=replace(_REDUCTIONS, **asked.reductions),
            rerank=rerank,
            highlight=can_highlight and asked.highlight is not False,
        )

    def fitted(self, modes: Modes) -> Modes:
        return modes

    async def search(self, question: Question, count: int) -> Found:
        return await Retriever(self._nodes, self.view, question, Urgency()).retrieve(count)

    def opening_prompt(self, question: Question) -> Prompt:
        return self._prompt(question, [], thinking=False)

    async def answer(self, question: Question, run: Run) -> Stream[Event]:
        retriever = Retriever(self._nodes, self.view, question, run.urgency())
        with run.meter.prefilling() as selecting:
            numbers, rounds = await self._select(retriever, run.modes)
        for selections in rounds:
            yield Routed(selections)
        if numbers is None:
            run.meter.count_routing(len(rounds), selecting.prefill_seconds)
            # Our own words would break a constraint.
            if not run.modes.constraint:
                yield Delta(_NOTHING_RELEVANT)
            yield Finished(Finish.NOTHING_RELEVANT)
            return

        found = await self.view.passages(numbers)
        room = _PromptRoom(self.view.model, question, run.meter.usage)
        passages = [found[n] for n in numbers if n in found and room.take(found[n].titled, len(found))]
        if len(passages) < len(found):
            yield Notice(f"only {len(passages)} of the {len(found)} best passages fit the prompt")
        for passage in passages:
            yield Cited(passage)

        if passages and self.view.routing.highlight:
            with run.meter.prefilling():
                sentence = await retriever.best_sentence(passages[0])
            # The best passage comes last in the prompt, so its best sentence stands next to the question.
            again = f"\n\n{sentence}"
            if sentence and room.take(again, len(passages)):
                passages[0] = replace(passages[0], text=passages[0].text.rstrip() + again)

        prompt = self._prompt(question, passages, run.modes.thinks)
        writing = Writing(run, stripped=True)
        async with run.generate(prompt) as generation, aclosing(writing.deltas(generation)) as deltas:
            run.meter.count_routing(len(rounds), selecting.prefill_seconds)
            async for delta in deltas:
                yield delta
        first = writing.first
        token_ids = [*prompt.prefix_ids, *prompt.token_ids, *first.opening, *first.completion.token_ids]
        yield Finished(first.completion.finish, self.view.model.tokenizer.decode(token_ids), writing.completions)

    async def _select(self, retriever: Retriever, modes: Modes) -> tuple[list[int] | None, list[Selections]]:
        """The passages to read, or None if nothing is relevant, and the rounds that found them."""
        view = self.view
        if view.given is not None:
            given = {layer: [Hit(number, 0) for number in numbers] for layer, numbers in view.given.items()}
            return view.given_numbers, [given]
        found = await retriever.retrieve(view.routing.top_k)
        if found.relevance < self._min_relevance(modes):
            return None, found.rounds
        hits = found.hits
        if view.scope.routing.top_k is None:
            hits = hits[:1] + [hit for hit in hits[1:] if hit.score >= _RIVAL_SHARE * hits[0].score]
        return [hit.number for hit in hits], found.rounds

    def _min_relevance(self, modes: Modes) -> float:
        asked = self.view.scope.routing
        if asked.min_relevance is not None:
            return asked.min_relevance
        # A caller who fixes the number of passages, or of tokens as a load test does, wants the model to run.
        if asked.top_k is not None or modes.ignore_eos:
            return 0
        return default_relevance(self.view.bank.passages)

    def _prompt(self, question: Question, passages: Sequence[Passage], thinking: bool) -> Prompt:
        """All before the last turn is the prefix, and the passages are also the selections that it attends to."""
        view = self.view
        prefix, token_ids = view.model.templates.answer_prompt(
            question.text, passages, question.system, question.history, thinking
        )
        prompt = Prompt(token_ids, prefix_ids=prefix, first_position=len(prefix), scope=view.bank.uuid)
        if not view.bank.settings.pooled_kv:
            return prompt
        numbers = [passage.number for passage in passages]
        given = view.given or dict.fromkeys(view.bank.settings.router_layers, numbers)
        kept = {layer: [number for number in chosen if number in numbers] for layer, chosen in given.items()}
        return replace(prompt, memory=replace(view.memory(), given=kept))


class _PromptRoom:
    """The room for passages' text, under both the request's cap and the model's context."""

    def __init__(self, model: ServedModel, question: Question, usage: Usage) -> None:
        asked = len(model.tokenizer.ids(question.flattened)) + _TURN_POSITIONS * len(question.history)
        self._free = model.checkpoint.max_positions - asked - _SPARE_POSITIONS
        self._cap = question.max_injected_tokens
        self._tokenizer = model.tokenizer
        self._usage = usage

    def take(self, text: str, passages: int) -> bool:
        """Counts the text as injected if it fits a prompt that has so many passages."""
        injected = self._usage.injected_tokens + len(self._tokenizer.ids(text))
        if injected > min(self._cap, self._free - _SEPARATOR_POSITIONS * passages):
            return False
        self._usage.injected_tokens = injected
        return True


def default_relevance(passages: int) -> float:
    least, most = _RELEVANCE_BOUNDS
    return min(max(_RELEVANCE_PER_DOUBLING * math.log2(max(1, passages)), least), most)
