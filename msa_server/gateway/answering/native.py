"""A native checkpoint's strategy: the model retrieves for itself, in the Memory Interleave loop."""

from contextlib import aclosing
from dataclasses import replace

from msa_core.checkpoint import Checkpoint
from msa_core.errors import InvalidArgument
from msa_core.routing import combine_layers
from msa_core.rpc.services import Stream
from msa_server.gateway.answering.events import Cited, Completion, Delta, Event, Finish, Finished, Routed
from msa_server.gateway.answering.found import Found
from msa_server.gateway.answering.modes import Modes
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.routing import AskedRouting, Routing
from msa_server.gateway.answering.run import Run
from msa_server.gateway.answering.view import View
from msa_server.gateway.answering.writing import Writing
from msa_server.gateway.catalog.bank_settings import BankSettings
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.nodes.generation import Generation
from msa_server.gateway.nodes.requests import Prompt, Urgency
from msa_server.gateway.text.interleave import Interleave, Marker, Step
from msa_server.gateway.text.streaming import AnswerText, Detokenizer
from msa_server.gateway.text.templates import Passage

# Hits that each layer reports to a search. Beyond them a passage's score is only bounded, so go well past top-k.
_DEPTH = 128


class Native:
    def __init__(self, view: View, nodes: Dispatcher) -> None:
        self.view = view
        self._nodes = nodes

    @staticmethod
    def routing(asked: AskedRouting, checkpoint: Checkpoint, settings: BankSettings) -> Routing:
        if asked.rerank or asked.min_relevance or asked.half_life_seconds:
            raise InvalidArgument(
                "a half-life, rerank and min_relevance are for adapted checkpoints; a native one chooses for itself"
            )
        if asked.highlight:
            raise InvalidArgument("highlight needs an adapted checkpoint's reranking, which is what finds the sentence")
        trained = checkpoint.native
        assert trained
        top_k = asked.top_k or trained.top_k
        # The checkpoint was trained with top-k empty positions after the prefix, whatever is selected.
        return Routing(top_k, replace(trained.reductions, **asked.reductions), position_gap=top_k)

    def fitted(self, modes: Modes) -> Modes:
        if modes.thinks:
            raise InvalidArgument("a native checkpoint answers without thinking")
        if not modes.max_tokens:
            raise InvalidArgument("a native checkpoint needs max_tokens to retrieve with")
        return replace(modes, after_marker=True)

    async def search(self, question: Question, count: int) -> Found:
        prompt = await self.view.model.text_work.run(lambda: self.opening_prompt(question), len(question.text))
        self.view.model.checkpoint.require_positions(prompt.end_position)
        by_layer = await self._nodes.route(prompt, max(_DEPTH, count), Urgency())
        hits = combine_layers(list(by_layer.values()), count)
        return Found(hits, [{layer: own[: self.view.routing.top_k] for layer, own in by_layer.items()}], hits)

    def opening_prompt(self, question: Question) -> Prompt:
        return self.view.prompt(*Interleave(self.view.model.tokenizer, question.flattened).begin_round())

    def answer(self, question: Question, run: Run) -> Stream[Event]:
        return _Loop(self.view, run, question).events()


class _Loop:
    def __init__(self, view: View, run: Run, question: Question) -> None:
        self._view = view
        self._run = run
        self._question = question
        self._interleave = Interleave(view.model.tokenizer, _as_trained(question))
        self._answer = AnswerText(run.modes.stop_strings)
        self._retrieval = Detokenizer(run.decode)
        # True if the answer is written by forks of the generation that retrieves.
        self._forks = not run.modes.plain
        self._cited: dict[int, Passage] = {}
        self._finish: Finish | None = None
        self._completions: list[Completion] = []

    async def events(self) -> Stream[Event]:
        interleave = self._interleave
        text_work = self._view.model.text_work
        while not self._finish:
            self._run.begin_round()
            prompt = self._view.prompt(*await text_work.run(interleave.begin_round, interleave.characters))
            if interleave.rounds > 1 and prompt.end_position > self._view.model.checkpoint.max_positions:
                self._finish = Finish.LENGTH
                break
            async with aclosing(self._round(prompt)) as events:
                async for event in events:
                    yield event

        # A model may answer without ever ending its retrieval.
        late = self._answer.feed(interleave.find_answer()) if interleave.retrieving else ""
        if text := late + self._answer.flush():
            yield Delta(text)
        if self._finish == Finish.STOP and not interleave.answering:
            self._finish = Finish.NO_ANSWER
        self._run.stop_string = self._run.stop_string or self._answer.matched
        yield Finished(self._finish, interleave.transcript, self._completions)

    async def _round(self, prompt: Prompt) -> Stream[Event]:
        """Sets `_finish`, or leaves the transcript ready for another round."""
        interleave = self._interleave
        run = self._run
        async with run.generate(prompt, run.stopping(interleave.passages_token.id)) as generation:
            yield Routed(generation.prefilled.selections)
            async for batch in generation.batches():
                token_ids = run.text_ids(batch)
                step, thought = self._read(token_ids)
                if thought:
                    yield Delta(reasoning=thought)
                for passage in await self._cite(step.numbers):
                    yield Cited(passage)
                if step.marker is Marker.ANSWER:
                    async with aclosing(self._branch(generation)) as events:
                        async for event in events:
                            yield event
                    return
                if step.answer:
                    yield Delta(step.answer)

                has_stop_token = len(token_ids) < len(batch.ids)
                if self._answer.stopped or (has_stop_token and not step.marker):
                    self._finish = Finish.STOP
                    return
                if step.marker is Marker.PASSAGES and run.tokens_left:
                    await self._inject_passages()
                    return
                if step.marker is Marker.QUESTION and run.tokens_left:
                    question_ids = await self._view.model.text_work.run(interleave.question_ids, interleave.characters)
                    await generation.rewind(len(interleave.round_ids), question_ids, run.stopping())
                    interleave.inject_question(question_ids)
        self._finish = Finish.LENGTH

    def _read(self, token_ids: list[int]) -> tuple[Step, str]:
        """What the tokens complete, as far as the first marker or stop string. Those after it are dropped.

        Also the text of those that come before the answer, if the request wants to see it.
        """
        modes = self._run.modes
        retrieval = []
        numbers: list[int] = []
        texts = []
        marker = None
        for token in token_ids:
            if modes.show_retrieval and not self._interleave.answering:
                retrieval.append(token)
            step = self._interleave.feed(token)
            if modes.skip_special_tokens and not self._run.decode([token]):
                step = replace(step, answer="")
            numbers += step.numbers
            marker = Marker.ANSWER if self._forks and self._interleave.has_reached_answer else step.marker
            texts.append("" if marker else self._answer.feed(step.answer))
            if marker or self._answer.stopped:
                break
        self._run.spend(len(texts))
        self._run.meter.usage.reasoning_tokens += len(retrieval)
        return Step(numbers, "".join(texts), marker), self._retrieval.feed_all(retrieval) if retrieval else ""

    async def _branch(self, generation: Generation) -> Stream[Event]:
        """Writes the choices. The transcript and the citations follow the first."""
        await generation.hold(len(self._interleave.round_ids))
        self._interleave.stop_at_answer()
        writing = Writing(self._run, stripped=True)
        opening = list(self._interleave.round_ids)
        async with aclosing(writing.deltas(generation, opening)) as deltas:
            async for delta in deltas:
                steps = () if delta.choice else map(self._interleave.feed, delta.token_ids)
                for passage in await self._cite([number for step in steps for number in step.numbers]):
                    yield Cited(passage)
                yield delta
        self._finish = writing.first.completion.finish
        self._completions = writing.completions

    async def _cite(self, numbers: list[int]) -> list[Passage]:
        """The passages that exist among those named for the first time, in the order written."""
        new = [number for number in dict.fromkeys(numbers) if number not in self._cited]
        if not new:
            return []
        found = await self._view.passages(new)
        self._cited |= found
        return [found[number] for number in new if number in found]

    async def _inject_passages(self) -> None:
        interleave = self._interleave
        usage = self._run.meter.usage
        injection = interleave.injection(self._cited[number] for number in interleave.wanted if number in self._cited)
        model = self._view.model
        tokens = len(await model.text_work.run(lambda: model.tokenizer.ids(injection), len(injection)))
        if interleave.rounds >= self._question.max_rounds:
            self._finish = Finish.MAX_ROUNDS
        elif usage.injected_tokens + tokens > self._question.max_injected_tokens:
            self._finish = Finish.MAX_INJECTED_TOKENS
        else:
            interleave.inject(injection)
            usage.injected_tokens += tokens


def _as_trained(question: Question) -> str:
    """Tools' definitions would route with the question, so the model meets a tool only in the grammar of its call."""
    return replace(question.conversation, tools=()).flattened(question.text)
