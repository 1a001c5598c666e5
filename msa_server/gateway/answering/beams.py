"""Beam search, by transformers' rules. Each beam is a generation that takes one token at a time."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from msa_core.proto import node
from msa_core.runtime.tasks import all_of
from msa_core.sampling.params import Stopping
from msa_server.gateway.generation import Generation


@dataclass(frozen=True, eq=False)
class Beam:
    """A token, after the beam that it extends. The root has none."""

    parent: "Beam | None" = None
    # The step that offered it.
    step: node.Token | None = None
    candidate: node.Candidate | None = None
    total: float = 0.0

    @property
    def token_ids(self) -> list[int]:
        return [candidate.id for _, candidate in self._path()]

    @property
    def tokens(self) -> list[node.Token]:
        tokens = []
        for step, candidate in self._path():
            tokens.append(node.Token(id=candidate.id, scores=step.scores))
            if step.scores.HasField("logprob"):
                tokens[-1].scores.logprob = candidate.logprob
        return tokens

    def _path(self) -> list[tuple[node.Token, node.Candidate]]:
        path, beam = [], self
        while beam.parent and beam.step and beam.candidate:
            path.append((beam.step, beam.candidate))
            beam = beam.parent
        return path[::-1]


class BeamSearch:
    """The choice of beams, with no I/O."""

    def __init__(self, width: int, length_penalty: float, most_tokens: int, ends: Callable[[Beam], bool]) -> None:
        self.running = [Beam()]
        # With their scores, the best first.
        self.finished: list[tuple[float, Beam]] = []
        self._width = width
        self._length_penalty = length_penalty
        self._most_tokens = most_tokens
        self._ends = ends
        self._length = 0

    def advance(self, steps: Sequence[node.Token]) -> None:
        """From the candidates of each running beam. None is running once none could do better."""
        self._length += 1
        pairs, divisor = zip(self.running, steps, strict=True), self._length**self._length_penalty
        longer = [Beam(beam, step, each, beam.total + each.score) for beam, step in pairs for each in step.candidates]
        self.running, last = [], self._length >= self._most_tokens
        for rank, beam in enumerate(sorted(longer, key=attrgetter("total"), reverse=True)):
            if len(self.running) == self._width:
                break
            if not last and not self._ends(beam):
                self.running.append(beam)
            elif rank < self._width:
                self.finished.append((beam.total / divisor, beam))
        self.finished = heapq.nlargest(self._width, self.finished, key=lambda scored: scored[0])
        if (
            self.running
            and len(self.finished) == self._width
            and self.running[0].total / divisor <= self.finished[-1][0]
        ):
            self.running = []


async def run_search(search: BeamSearch, parent: Generation, opening: list[int], settings: node.Start) -> None:
    """`settings` allow one token. A beam's first heir takes over its generation, and the others fork it."""
    stopping = Stopping.from_proto(settings.stopping)

    async def step(generation: Generation) -> node.Token:
        return [node.Token(), *[token async for token in generation.tokens()]][-1]

    async def extend(beam: Beam, generation: Generation, inherits: bool) -> Generation:
        token_ids = opening + beam.token_ids
        if not inherits:
            return await generation.fork(token_ids, settings)
        await generation.rewind(len(token_ids) - 1, token_ids[-1:], stopping)
        return generation

    generations = [await parent.fork(opening, settings)]
    while True:
        held: dict[Beam | None, Generation] = dict(zip(search.running, generations, strict=True))
        search.advance(await all_of(map(step, generations)))
        heirs = {beam.parent: beam for beam in reversed(search.running)}
        await all_of(generation.aclose() for beam, generation in held.items() if beam not in heirs)
        if not search.running:
            return
        generations = await all_of(extend(b, held[b.parent], heirs[b.parent] is b) for b in search.running)
