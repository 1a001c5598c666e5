"""Writes a request's choices, once its prompt is prefilled and any retrieval is done.

A plain request goes on as it began. Any other forks that generation: for each sample or for a beam search,
and again between thinking and answering.
"""

from contextlib import aclosing
from functools import partial

from msa_core.proto import api, node
from msa_core.rpc.services import Stream
from msa_core.runtime.tasks import merged, stream_of
from msa_server.gateway.answering.choice import Choice
from msa_server.gateway.answering.run import Run
from msa_server.gateway.answering.thinking import Thinking
from msa_server.gateway.nodes.generation import Generation
from msa_server.gateway.nodes.inbox import TokenBatch


class Writing:
    def __init__(self, run: Run, stripped: bool) -> None:
        """`stripped` answers have no white space at their ends."""
        self.choices = [Choice(run, index, stripped) for index in range(run.modes.choices)]
        self._run = run
        self._stripped = stripped

    @property
    def first(self) -> Choice:
        return self.choices[0]

    @property
    def results(self) -> list[api.Choice]:
        return [] if self._run.modes.plain else [choice.result for choice in self.choices]

    def deltas(self, generation: Generation, opening: list[int] | None = None) -> Stream[api.Delta]:
        """`opening` is what follows the prompt so far."""
        if self._run.modes.plain:
            return self.first.write(generation.batches())
        for choice in self.choices:
            choice.opening = list(opening or ())
        writers = self.choices[:1] if self._run.modes.asked.beams else self.choices
        return merged(map(partial(self._write, generation), writers))

    async def _write(self, parent: Generation, choice: Choice) -> Stream[api.Delta]:
        run, source = self._run, parent
        if run.modes.thinks:
            async for delta in (thinking := Thinking(run, choice, parent)).deltas():
                yield delta
            source = thinking.generation
        if not (most_tokens := max(0, min(choice.tokens_left, source.room - len(choice.opening)))):
            return
        settings = run.modes.for_answer(choice.index, len(choice.opening))
        if run.modes.asked.beams:
            async for delta in self._search(source, settings, most_tokens):
                yield delta
            return
        answer = await source.fork(choice.opening, run.for_fork(settings, most_tokens))
        async with aclosing(answer):
            if source is not parent:
                await source.aclose()
            async for delta in choice.write(answer.batches()):
                yield delta
            await answer.drain()

    async def _search(self, source: Generation, settings: node.Start, most_tokens: int) -> Stream[api.Delta]:
        run, first, asked = self._run, self.first, self._run.modes.asked
        length_penalty = asked.length_penalty if asked.HasField("length_penalty") else 1.0
        settings.beams.CopyFrom(
            node.BeamSearch(
                width=asked.beams, length_penalty=length_penalty, stop_strings=run.modes.stops, stripped=self._stripped
            )
        )
        async with aclosing(await source.fork(first.opening, run.for_fork(settings, most_tokens))) as search:
            finished = await search.beams()
            await search.drain()
        del self.choices[max(1, len(finished)) :]  # A constraint may allow fewer texts than were asked for.
        for choice, beam in zip(self.choices, finished, strict=False):
            choice.result.score = beam.score
            choice.result.reasoning = first.result.reasoning
            async for delta in choice.write(stream_of([TokenBatch.of(list(beam.tokens))])):
                yield delta


def ask_events(delta: api.Delta) -> list[api.AskResponse]:
    if delta.reasoning:
        return [api.AskResponse(reasoning=delta.reasoning, choice=delta.choice)]
    if delta.text or delta.tokens:
        return [api.AskResponse(text=delta.text, choice=delta.choice, tokens=delta.tokens)]
    return []
