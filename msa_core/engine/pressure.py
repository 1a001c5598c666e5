"""What an engine's load costs: each answer's delays, and one figure for the whole engine to be scaled by."""

import math
from collections.abc import Collection, Iterator

from msa_core.engine.request import Delayed, Request
from msa_core.engine.scheduler import Run
from msa_core.runtime.averages import TimeAverage

# A shorter pause between two steps is the loop's own, and not other work on the engine's thread.
_LOOP_SECONDS = 0.002
_REPORTED_SECONDS = 0.01
# An engine counts as saturated when its answers' steps take this many times as long as its quickest.
_SATURATED_SLOWDOWN = 4.0


class Pressure:
    def __init__(self) -> None:
        self._step_ended = 0.0
        self._quickest = math.inf
        self._slowdown = TimeAverage()

    def note_step(
        self, began: float, ended: float, runs: list[Run[Request]], requests: Collection[Request]
    ) -> Iterator[tuple[Request, Delayed]]:
        """Yields the delays that are worth telling by now."""
        previous, seconds = self._step_ended, ended - began
        answers = {run.sequence: run.count for run in runs if run.sequence.answering_since < began}
        tokens = sum(run.count for run in runs)
        self._step_ended = ended
        if answers:
            if len(answers) == len(runs):
                self._quickest = min(self._quickest, seconds)
            # A request that has the step to itself is slow only by its own length, which more nodes wouldn't help.
            slowdown = min(seconds / self._quickest, len(runs))
            self._slowdown.add(max(0.0, slowdown - 1), began, ended)

        for_prompts = seconds * (1 - sum(answers.values()) / tokens) if tokens else 0.0
        if len(answers) == len(requests) and began - previous < _LOOP_SECONDS:
            return
        for request in requests:
            if request.answering_since >= began or (request.finished and request not in answers):
                continue
            gap = began - max(previous, request.answering_since)
            if request in answers:
                request.held_up_seconds += for_prompts + (gap if gap > _LOOP_SECONDS else 0.0)
            elif request.tokens_left > 0:
                request.paused_seconds += gap + seconds
            if request.paused_seconds + request.held_up_seconds >= _REPORTED_SECONDS:
                yield request, Delayed(request.paused_seconds, request.held_up_seconds)
                request.paused_seconds = request.held_up_seconds = 0.0

    def slowdown(self, now: float) -> float:
        """0 while answers come as fast as they can here, and 1 at `_SATURATED_SLOWDOWN` times as long."""
        return self._slowdown.at(now) / (_SATURATED_SLOWDOWN - 1)
