"""Writes a request's choices, once its prompt is prefilled and any retrieval is done.

A plain request goes on as it began. Any other forks that generation: for each sample or for a beam search,
and again between thinking and answering.
"""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from msa_core.rpc.services import Stream
from msa_core.runtime.tasks import merged, stream_of
from msa_server.gateway.answering.choice import Choice
from msa_server.gateway.answering.events import Completion, Delta
from msa_server.gateway.answering.run import Run
from msa_server.gateway.answering.thinking import Thinking
from msa_server.gateway.nodes.generation import Generation
from msa_server.gateway.nodes.requests import BeamSearch, Decoding


class Writing:
    def __init__(self, run: Run, stripped: bool) -> None:
        """`stripped` answers have no white space at their ends."""
        self._choices = [Choice(run, index, stripped) for index in range(run.modes.choice_count)]
        self._run = run
        self._stripped = stripped

    @property
    def first(self) -> Choice:
        return self._choices[0]

    @property
    def completions(self) -> list[Completion]:
        return [choice.completion for choice in self._choices]

    def deltas(self, generation: Generation, opening: Sequence[int] = ()) -> Stream[Delta]:
        """`opening` is the tokens that follow the prompt so far."""
        if self._run.modes.plain:
            return self.first.write(generation.batches())
        for choice in self._choices:
            choice.opening = list(opening)
        writers = self._choices[:1] if self._run.modes.beams else self._choices
        return merged(map(partial(self._write, generation), writers))

    async def _write(self, parent: Generation, choice: Choice) -> Stream[Delta]:
        run = self._run
        source = parent
        if run.modes.thinks:
            thinking = Thinking(run, choice, parent)
            async for delta in thinking.deltas():
                yield delta
            source = thinking.generation

        max_tokens = min(choice.tokens_left, source.room - len(choice.opening))
        if max_tokens <= 0:
            return
        decoding = run.answering(choice.index, len(choice.opening), max_tokens)
        if run.modes.beams:
            async for delta in self._search(source, decoding):
                yield delta
            return
        async with aclosing(await source.fork(choice.opening, decoding)) as answer:
            if source is not parent:
                await source.aclose()
            async for delta in choice.write(answer.batches()):
                yield delta
            await answer.drain()

    async def _search(self, source: Generation, decoding: Decoding) -> Stream[Delta]:
        modes = self._run.modes
        length_penalty = 1.0 if modes.length_penalty is None else modes.length_penalty
        decoding = replace(decoding, beams=BeamSearch(modes.beams, length_penalty, modes.stop_strings, self._stripped))
        async with aclosing(await source.fork(self.first.opening, decoding)) as search:
            beams = await search.beams()
            await search.drain()
        # A constraint may allow fewer texts than were asked for.
        del self._choices[max(1, len(beams)) :]
        for choice, beam in zip(self._choices, beams, strict=False):
            choice.completion.beam_score = beam.score
            choice.completion.reasoning = self.first.completion.reasoning
            async for delta in choice.write(stream_of([beam.tokens])):
                yield delta
