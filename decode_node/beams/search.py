"""The choice of beams, by transformers' rules. No tensors and no I/O."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from msa_core.sampling.logprobs import Candidate, TokenScores
from msa_core.sampling.params import Stopping


@dataclass(frozen=True)
class BeamSettings:
    width: int
    length_penalty: float
    stopping: Stopping
    stop_strings: tuple[str, ...] = ()
    # White space at the start of a beam's text isn't searched for stop strings.
    stripped: bool = False

    @property
    def candidates(self) -> int:
        """Of each beam: enough that some go on, however many of them end."""
        return 2 * self.width + len(self.stopping.stop_token_ids)


@dataclass(frozen=True, eq=False)
class Beam:
    """A token, after the beam that it extends. The root has none."""

    parent: "Beam | None" = None
    # The step that offered it.
    step: TokenScores | None = None
    candidate: Candidate | None = None
    total: float = 0.0

    @property
    def token_ids(self) -> list[int]:
        return [candidate.id for _, candidate in self._path()]

    @property
    def scores(self) -> list[TokenScores]:
        """What was reported at each of its tokens."""
        return [
            replace(step, id=candidate.id, logprob=None if step.logprob is None else candidate.logprob)
            for step, candidate in self._path()
        ]

    def _path(self) -> list[tuple[TokenScores, Candidate]]:
        path = []
        beam = self
        while beam.parent and beam.step and beam.candidate:
            path.append((beam.step, beam.candidate))
            beam = beam.parent
        return path[::-1]


class BeamSearch:
    def __init__(self, settings: BeamSettings, decode: Callable[[list[int]], str]) -> None:
        """`decode` gives the text of tokens, and is called only if there are stop strings."""
        self.running = [Beam()]
        # With their scores, the best first.
        self.finished: list[tuple[float, Beam]] = []
        self.most_tokens = settings.stopping.max_tokens
        self._settings = settings
        self._decode = decode
        self._length = 0

    def advance(self, steps: Sequence[TokenScores]) -> None:
        """From the candidates of each running beam. None is running once none could do better."""
        width = self._settings.width
        self._length += 1
        divisor = self._length**self._settings.length_penalty
        longer = [
            Beam(beam, step, candidate, beam.total + candidate.score)
            for beam, step in zip(self.running, steps, strict=True)
            for candidate in step.candidates
        ]
        self.running = []
        for rank, beam in enumerate(sorted(longer, key=attrgetter("total"), reverse=True)):
            if len(self.running) == width:
                break
            if self._length < self.most_tokens and not self._ends(beam):
                self.running.append(beam)
            elif rank < width:
                self.finished.append((beam.total / divisor, beam))
        self.finished = heapq.nlargest(width, self.finished, key=lambda scored: scored[0])
        if self.running and len(self.finished) == width and self.running[0].total / divisor <= self.finished[-1][0]:
            self.running = []

    def _ends(self, beam: Beam) -> bool:
        settings = self._settings
        if beam.candidate and beam.candidate.id in settings.stopping.stop_token_ids:
            return True
        if not settings.stop_strings:
            return False
        text = self._decode(beam.token_ids)
        return any(stop in (text.lstrip() if settings.stripped else text) for stop in settings.stop_strings)
