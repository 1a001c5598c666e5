"""Counts and times one request over all its rounds, for its caller and for the metrics."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msa_core.runtime.precedence import Precedence
from msa_server.gateway.monitoring import Monitor
from msa_server.gateway.nodes.requests import Prompt
from msa_server.gateway.nodes.results import Delays, Prefilled


@dataclass
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    injected_tokens: int = 0
    cached_tokens: int = 0
    moves: int = 0
    reasoning_tokens: int = 0


@dataclass
class RoundTimings:
    routing_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


@dataclass
class Timings:
    first_token_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    total_seconds: float = 0.0
    queue_seconds: float = 0.0
    routing_seconds: float = 0.0
    handoff_bytes: int = 0
    handoff_seconds: float = 0.0
    handoff_overlapped_seconds: float = 0.0
    paused_seconds: float = 0.0
    held_up_seconds: float = 0.0


class Meter:
    """Made when the request arrives."""

    def __init__(self, monitor: Monitor, questions: Precedence) -> None:
        self.usage = Usage()
        self.rounds: list[RoundTimings] = []
        self.has_finished = False
        self._monitor = monitor
        self._questions = questions
        self._timings = Timings()
        self._cached_slots = 0
        self._began = time.perf_counter()
        self._last_token = 0.0
        # The last round has routed, and the next prefill is its own.
        self._awaits_prompt = False

    @property
    def age_seconds(self) -> float:
        return time.perf_counter() - self._began

    @property
    def has_first_token(self) -> bool:
        return bool(self._timings.first_token_seconds)

    @contextlib.contextmanager
    def prefilling(self) -> Iterator[RoundTimings]:
        """Counts the block as prefill, during which documents wait. What it yields has the block's time afterwards."""
        began = time.perf_counter()
        timings = RoundTimings()
        try:
            with self._questions.urgent():
                yield timings
        finally:
            timings.prefill_seconds = time.perf_counter() - began
            self._timings.prefill_seconds += timings.prefill_seconds

    @contextlib.contextmanager
    def decoding(self, timings: RoundTimings) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            timings.decode_seconds = time.perf_counter() - began

    def count_prefill(self, prompt: Prompt, prefilled: Prefilled, timings: RoundTimings, layers: int) -> None:
        """Adds a round, whose wait for the prefill is in `timings`."""
        timings.routing_seconds = min(prefilled.routing_seconds, timings.prefill_seconds)
        timings.prefill_seconds -= timings.routing_seconds
        self._timings.queue_seconds += min(prefilled.queue_seconds, timings.prefill_seconds)
        self._timings.handoff_bytes += prefilled.handoff.bytes
        self._timings.handoff_seconds += prefilled.handoff.seconds
        self._timings.handoff_overlapped_seconds += prefilled.handoff.overlapped_seconds

        self.count_prompt(prompt)
        self._cached_slots += prefilled.cached_slots
        self.usage.cached_tokens = self._cached_slots // layers

        if not self.has_first_token:
            self._timings.first_token_seconds = self.age_seconds
            self._monitor.first_token.observe(self._timings.first_token_seconds)
        if self._awaits_prompt:
            timings.routing_seconds += self.rounds.pop().routing_seconds
            self._awaits_prompt = False
        self.rounds.append(timings)

    def count_prompt(self, prompt: Prompt) -> None:
        tokens = len(prompt.prefix_ids) + len(prompt.token_ids)
        self.usage.prompt_tokens += tokens
        self._monitor.prompt_tokens.inc(tokens)

    def count_routing(self, rounds: int, seconds: float) -> None:
        """For rounds that route before any prompt is built. They share the time, and only the last may generate."""
        self.rounds += [RoundTimings(routing_seconds=seconds / rounds) for _ in range(rounds)]
        self._awaits_prompt = True

    def count_tokens(self, count: int, one_stream: bool) -> None:
        """For generated tokens that came together, and are kept. Only a lone stream has gaps worth measuring."""
        if not count:
            return
        now = time.perf_counter()
        if one_stream:
            if self.usage.completion_tokens:
                self._monitor.between_tokens.observe(now - self._last_token)
            for _ in range(count - 1):
                self._monitor.between_tokens.observe(0)
        self._monitor.generated_tokens.inc(count)
        self.usage.completion_tokens += count
        self._last_token = now

    def count_moves(self, moves: int) -> None:
        self.usage.moves += moves
        self._monitor.migrations.inc(moves)

    def count_delays(self, delays: Sequence[Delays]) -> None:
        """Of a round's streams. Those of several choices overlap, so the worst counts."""
        self._timings.paused_seconds += max((each.paused_seconds for each in delays), default=0)
        self._timings.held_up_seconds += max((each.held_up_seconds for each in delays), default=0)

    def timings(self) -> Timings:
        """As of its end, or else of now."""
        timings = self._timings
        if not self.has_finished:
            timings.total_seconds = self.age_seconds
            timings.routing_seconds = sum(each.routing_seconds for each in self.rounds)
            timings.decode_seconds = timings.total_seconds - timings.prefill_seconds
        return timings

    def finish_search(self) -> None:
        """All of a search is routing, and it is no part of the answers' metrics."""
        timings = self.timings()
        timings.routing_seconds = timings.prefill_seconds
        self.has_finished = True

    def finish(self) -> Timings:
        timings = self.timings()
        self.has_finished = True
        self._monitor.finished(timings.total_seconds, timings.queue_seconds, timings.routing_seconds, len(self.rounds))
        return timings
