"""Ask with a native checkpoint: runs the Memory Interleave loop on the nodes."""

from contextlib import aclosing

from msa_core.proto import api, node
from msa_core.rpc.services import Stream
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.run import Run
from msa_server.gateway.answering.view import View, citation_of
from msa_server.gateway.answering.writing import Writing, ask_events
from msa_server.gateway.nodes.generation import Generation
from msa_server.gateway.text.interleave import Interleave, Marker, Step
from msa_server.gateway.text.streaming import AnswerText
from msa_server.gateway.text.templates import Passage


class NativeLoop:
    def __init__(self, view: View, run: Run, question: Question) -> None:
        self._view = view
        self._run = run
        self._question = question
        self._interleave = Interleave(view.model.tokenizer, question.flattened)
        self._answer = AnswerText(run.modes.stops)
        # True if the answer is written by forks of the generation that retrieves.
        self._forks = not run.modes.plain
        self._cited: dict[int, Passage] = {}
        self._finish = api.FINISH_REASON_UNSPECIFIED
        self._choices: list[api.Choice] = []

    async def events(self) -> Stream[api.AskResponse]:
        interleave = self._interleave
        while not self._finish:
            self._run.begin_round()
            prompt = await self._view.prompt(*interleave.begin_round())
            end = prompt.first_position + len(prompt.token_ids)
            if interleave.rounds > 1 and end > self._view.model.checkpoint.max_positions:
                self._finish = api.FINISH_REASON_LENGTH
                break
            async with aclosing(self._round(prompt)) as events:
                async for event in events:
                    yield event

        # A model may answer without ever ending its retrieval.
        late = self._answer.feed(interleave.find_answer()) if interleave.retrieving else ""
        if text := late + self._answer.flush():
            yield api.AskResponse(text=text)
        if self._finish == api.FINISH_REASON_STOP and not interleave.answering:
            self._finish = api.FINISH_REASON_NO_ANSWER
        answer = api.Answer(finish_reason=self._finish, transcript=interleave.transcript, choices=self._choices)
        yield api.AskResponse(answer=answer)

    async def _round(self, prompt: node.Prompt) -> Stream[api.AskResponse]:
        """Sets `_finish`, or leaves the transcript ready for another round."""
        interleave, run = self._interleave, self._run
        question_ids = interleave.question_ids
        async with run.generate(prompt, run.stopping(interleave.passages_token.id)) as generation:
            yield api.AskResponse(round=generation.prefilled.round)
            async for batch in generation.batches():
                token_ids = run.text_ids(batch)
                step = self._read(token_ids)
                for passage in await self._cite(step.numbers):
                    yield api.AskResponse(citation=citation_of(passage))
                if step.marker is Marker.ANSWER:
                    async with aclosing(self._branch(generation)) as events:
                        async for event in events:
                            yield event
                    return
                if step.answer:
                    yield api.AskResponse(text=step.answer)

                if self._answer.stopped or (len(token_ids) < len(batch.ids) and not step.marker):
                    self._finish = api.FINISH_REASON_STOP
                    return
                if step.marker is Marker.PASSAGES and run.tokens_left:
                    self._inject_passages()
                    return
                if step.marker is Marker.QUESTION and run.tokens_left:
                    await generation.rewind(len(interleave.round_ids), question_ids, run.stopping())
                    interleave.inject_question()
        self._finish = api.FINISH_REASON_LENGTH

    def _read(self, token_ids: list[int]) -> Step:
        """What the tokens complete, as far as the first marker or stop string. Those after it are dropped."""
        numbers: list[int] = []
        texts = []
        marker = None
        for token in token_ids:
            step = self._interleave.feed(token)
            numbers += step.numbers
            marker = Marker.ANSWER if self._forks and self._interleave.has_reached_answer else step.marker
            texts.append("" if marker else self._answer.feed(step.answer))
            if marker or self._answer.stopped:
                break
        self._run.count_tokens(len(texts))
        return Step(numbers, "".join(texts), marker)

    async def _branch(self, generation: Generation) -> Stream[api.AskResponse]:
        """Writes the choices. The transcript and the citations follow the first."""
        await generation.hold(len(self._interleave.round_ids))
        self._interleave.stop_at_answer()
        writing = Writing(self._run, stripped=True)
        opening = list(self._interleave.round_ids)
        async with aclosing(writing.deltas(generation, opening)) as deltas:
            async for delta in deltas:
                steps = () if delta.choice else map(self._interleave.feed, delta.token_ids)
                for passage in await self._cite([number for step in steps for number in step.numbers]):
                    yield api.AskResponse(citation=citation_of(passage))
                for event in ask_events(delta):
                    yield event
        self._finish, self._choices = writing.first.result.finish_reason, writing.results

    async def _cite(self, numbers: list[int]) -> list[Passage]:
        """The passages that exist among those named for the first time, in the order written."""
        new = [number for number in dict.fromkeys(numbers) if number not in self._cited]
        if not new:
            return []
        found = await self._view.passages(new)
        self._cited |= found
        return [found[number] for number in new if number in found]

    def _inject_passages(self) -> None:
        interleave, usage = self._interleave, self._run.usage
        injection = interleave.injection(self._cited[number] for number in interleave.wanted if number in self._cited)
        tokens = len(self._view.model.tokenizer.ids(injection))
        if interleave.rounds >= self._question.max_rounds:
            self._finish = api.FINISH_REASON_MAX_ROUNDS
        elif usage.injected_tokens + tokens > self._question.max_injected_tokens:
            self._finish = api.FINISH_REASON_MAX_INJECTED_TOKENS
        else:
            interleave.inject(injection)
            usage.injected_tokens += tokens
