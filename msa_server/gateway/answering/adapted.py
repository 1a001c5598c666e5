"""Ask with an adapted checkpoint: find the best passages, then answer from them or say that there are none."""

import math
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property

from msa_core.proto import api, node
from msa_core.routing import Hit, round_of
from msa_core.rpc.services import Stream
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.retrieval import best_sentence, retrieve
from msa_server.gateway.answering.run import Run
from msa_server.gateway.answering.view import View, citation_of
from msa_server.gateway.answering.writing import Writing, ask_events
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.text.templates import Passage

# Positions that passages leave free: the template's, and a short answer's.
_SPARE_POSITIONS = 192
_TURN_POSITIONS = 6
# A passage scoring less than this share of the best one's only distracts a small model.
_RIVAL_SHARE = 0.8
# The more passages there are, the more of any question one of them has by chance.
_RELEVANCE_PER_DOUBLING, _RELEVANCE_BOUNDS = 0.032, (0.1, 0.25)
_NOTHING_RELEVANT = "I found nothing in the documents that answers this."


class AdaptedLoop:
    def __init__(self, nodes: Dispatcher, view: View, run: Run, question: Question) -> None:
        self._nodes = nodes
        self._view = view
        self._run = run
        self._question = question

    async def events(self) -> Stream[api.AskResponse]:
        tokenizer, run = self._view.model.tokenizer, self._run
        with run.prefilling() as selecting:
            numbers, rounds = await self._select()
        for routing in rounds:
            yield api.AskResponse(round=routing)
        if numbers is None:
            run.count_routing(len(rounds), selecting.prefill_seconds)
            if not run.modes.rules.grammar:  # It would break the constraint.
                yield api.AskResponse(text=_NOTHING_RELEVANT)
            yield api.AskResponse(answer=api.Answer(finish_reason=api.FINISH_REASON_NOTHING_RELEVANT))
            return

        found = await self._view.passages(numbers)
        passages = [found[n] for n in numbers if n in found and self._fits(found[n].titled, len(found))]
        if len(passages) < len(found):
            yield api.AskResponse(notice=f"only {len(passages)} of the {len(found)} best passages fit the prompt")
        for passage in passages:
            yield api.AskResponse(citation=citation_of(passage))

        if passages and self._view.highlight:
            passages[0] = await self._highlighted(passages[0], len(passages))
        prompt = await answer_prompt(self._view, self._question, passages, run.modes.thinks)
        writing = Writing(run, stripped=True)
        async with run.generate(prompt) as generation, aclosing(writing.deltas(generation)) as deltas:
            run.count_routing(len(rounds), selecting.prefill_seconds)
            async for delta in deltas:
                for event in ask_events(delta):
                    yield event
        first = writing.first
        transcript = tokenizer.decode([*prompt.prefix_ids, *prompt.token_ids, *first.opening, *first.result.token_ids])
        answer = api.Answer(finish_reason=first.result.finish_reason, transcript=transcript, choices=writing.results)
        yield api.AskResponse(answer=answer)

    async def _select(self) -> tuple[list[int] | None, list[api.Round]]:
        """The passages to read, or None if nothing is relevant."""
        view = self._view
        if view.given is not None:
            given = {layer: [Hit(number, 0) for number in numbers] for layer, numbers in view.given.items()}
            return view.given_numbers, [round_of(given)]
        found = await retrieve(self._nodes, view, self._question, view.top_k, self._run.urgency())
        # Who fixes the number of passages, or of tokens as a load test does, wants the model to run.
        default = 0 if view.top_k_is_callers or self._run.modes.ignores_eos else default_relevance(view.bank.passages)
        if found.relevance < (default if view.min_relevance is None else view.min_relevance):
            return None, found.rounds
        hits = found.hits
        if not view.top_k_is_callers:
            hits = hits[:1] + [hit for hit in hits[1:] if hit.score >= _RIVAL_SHARE * hits[0].score]
        return [hit.number for hit in hits], found.rounds

    async def _highlighted(self, passage: Passage, among: int) -> Passage:
        """With its best sentence again at its end, next to the question, if there is room."""
        with self._run.prefilling():
            sentence = await best_sentence(self._nodes, self._view, self._question, passage)
        again = f"\n\n{sentence}"
        return (
            replace(passage, text=passage.text.rstrip() + again) if sentence and self._fits(again, among) else passage
        )

    def _fits(self, text: str, passages: int) -> bool:
        """Counts it as injected if it fits both the request's cap and the model's context."""
        model, usage = self._view.model, self._run.usage
        # Each passage also takes a separator.
        free = model.checkpoint.max_positions - self._asked_tokens - _SPARE_POSITIONS - 2 * passages
        injected = usage.injected_tokens + len(model.tokenizer.ids(text))
        if fits := injected <= min(self._question.max_injected_tokens, free):
            usage.injected_tokens = injected
        return fits

    @cached_property
    def _asked_tokens(self) -> int:
        question = self._question
        return len(self._view.model.tokenizer.ids(question.flattened)) + _TURN_POSITIONS * len(question.history)


def default_relevance(passages: int) -> float:
    least, most = _RELEVANCE_BOUNDS
    return min(max(_RELEVANCE_PER_DOUBLING * math.log2(max(1, passages)), least), most)


async def answer_prompt(view: View, question: Question, passages: list[Passage], thinking: bool = False) -> node.Prompt:
    """As a native round's, with all before the last turn as the prefix and the passages as selections."""
    prefix, token_ids = view.model.templates.answer_prompt(
        question.text, passages, question.system, question.history, thinking
    )
    prompt = node.Prompt(prefix_ids=prefix, token_ids=token_ids, first_position=len(prefix), scope=view.bank.uuid)
    if view.bank.settings.pooled_kv:
        numbers = [passage.number for passage in passages]
        given = view.given or dict.fromkeys(view.bank.settings.router_layers, numbers)
        kept = {layer: [number for number in chosen if number in numbers] for layer, chosen in given.items()}
        prompt.memory.CopyFrom(await view.memory(kept))
    return prompt
