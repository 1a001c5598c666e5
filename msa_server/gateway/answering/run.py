"""One request's generation settings and its accounts, over all its rounds."""

import contextlib
import time
from collections.abc import AsyncIterator, Iterator

from msa_core.errors import InvalidArgument
from msa_core.proto import api, node
from msa_core.sampling import Sampling, Stopping
from msa_server import limits
from msa_server.gateway.attempts import Refresh
from msa_server.gateway.context import Context
from msa_server.gateway.generation import Generation

_DEFAULT_MAX_TOKENS = 512
_DEFAULT_SESSION_SECONDS = 600


class Run:
    def __init__(self, context: Context, request: api.AskRequest | api.GenerateRequest) -> None:
        stopping = request.stopping
        self.usage = api.Usage()
        self.rounds: list[api.RoundTimings] = []
        # Set if it reads a bank.
        self.refresh: Refresh | None = None
        self.stops = list(stopping.stop)
        self.ignores_eos = stopping.ignore_eos
        self.stop_token_ids = frozenset(stopping.stop_token_ids).union(
            () if stopping.ignore_eos else context.eos_token_ids
        )
        self._context = context
        self._sampling = Sampling.from_proto(request.sampling)
        self._priority = limits.require_between("priority", request.priority, -limits.PRIORITY, limits.PRIORITY)
        self._session = _session(request.session)
        self._cached_slots = 0
        self._generation: Generation | None = None
        self._max_tokens = stopping.max_tokens if stopping.HasField("max_tokens") else _DEFAULT_MAX_TOKENS
        self._timings = api.Timings()
        self._began = time.perf_counter()
        self._last_token = 0.0

        limits.require_between("max_tokens", self._max_tokens, 1, limits.TOKENS)
        limits.require_between("the number of stop strings", len(self.stops), 0, limits.STOP_STRINGS)
        limits.require_between("the number of stop tokens", len(stopping.stop_token_ids), 0, limits.STOP_TOKENS)
        for stop in self.stops:
            limits.require_short("a stop string", stop, limits.NAME_CHARACTERS)
            if not stop:
                raise InvalidArgument("a stop string is empty")

    @property
    def tokens_left(self) -> int:
        return self._max_tokens - self.usage.completion_tokens

    @property
    def has_more(self) -> bool:
        """True if its next token is to be streamed with the last."""
        return bool(self._generation and self._generation.has_more)

    def urgency(self) -> node.Urgency:
        age, begun = time.perf_counter() - self._began, bool(self._timings.first_token_seconds)
        return node.Urgency(priority=self._priority, age_seconds=age, begun=begun)

    def stopping(self, *also: int) -> Stopping:
        return Stopping(self.tokens_left, self.stop_token_ids.union(also))

    def keeps(self, token: node.Token) -> bool:
        """Counts a generated token, unless it is the one that ends the text and is no part of it."""
        if token.id in self.stop_token_ids:
            return False
        monitor, now = self._context.monitor, time.perf_counter()
        if self.usage.completion_tokens:
            monitor.between_tokens.observe(now - self._last_token)
        monitor.generated_tokens.inc()
        self.usage.completion_tokens += 1
        self._last_token = now
        return True

    @contextlib.asynccontextmanager
    async def generate(self, prompt: node.Prompt, *also_stop: int, append_tokens: int = 0) -> AsyncIterator[Generation]:
        self._context.checkpoint.require_positions(prompt.first_position + len(prompt.token_ids))
        start = node.Start(
            prompt=prompt,
            sampling=self._sampling.to_proto(),
            stopping=self.stopping(*also_stop).to_proto(),
            append_tokens=append_tokens,
            urgency=self.urgency(),
        )
        start.prompt.session.CopyFrom(self._session)
        async with contextlib.AsyncExitStack() as stack:
            with self.prefilling() as timings:
                generation = await stack.enter_async_context(self._context.nodes.generate(start, self.refresh))
            self._generation = generation
            self._count_round(prompt, generation.prefilled, timings)
            began = time.perf_counter()
            try:
                yield generation
            finally:
                timings.decode_seconds = time.perf_counter() - began
                self.usage.moves += generation.moves
                self._context.monitor.migrations.inc(generation.moves)

    @contextlib.contextmanager
    def prefilling(self) -> Iterator[api.RoundTimings]:
        """What it yields has the block's time afterwards."""
        began, timings = time.perf_counter(), api.RoundTimings()
        with self._context.questions.urgent():
            yield timings
        timings.prefill_seconds = time.perf_counter() - began
        self._timings.prefill_seconds += timings.prefill_seconds

    def count_routing(self, rounds: int, seconds: float) -> None:
        """For an adapted checkpoint, whose rounds share their time, and only the last of which may generate."""
        self.rounds[:0] = [api.RoundTimings() for _ in range(rounds - len(self.rounds))]
        for timings in self.rounds:
            timings.routing_seconds += seconds / rounds

    def finish(self) -> api.Timings:
        self._timings.total_seconds = time.perf_counter() - self._began
        self._timings.routing_seconds = sum(timings.routing_seconds for timings in self.rounds)
        self._timings.decode_seconds = self._timings.total_seconds - self._timings.prefill_seconds
        self._context.monitor.finished(self._timings, len(self.rounds))
        return self._timings

    def _count_round(self, prompt: node.Prompt, prefilled: node.Prefilled, timings: api.RoundTimings) -> None:
        monitor, tokens = self._context.monitor, len(prompt.prefix_ids) + len(prompt.token_ids)
        timings.routing_seconds = min(prefilled.routing_seconds, timings.prefill_seconds)
        timings.prefill_seconds -= timings.routing_seconds
        self._timings.queue_seconds += min(prefilled.queue_seconds, timings.prefill_seconds)
        self.usage.prompt_tokens += tokens
        monitor.prompt_tokens.inc(tokens)
        self._cached_slots += prefilled.cached_slots
        self.usage.cached_tokens = self._cached_slots // self._context.checkpoint.depth
        if not self.rounds:
            self._timings.first_token_seconds = time.perf_counter() - self._began
            monitor.first_token.observe(self._timings.first_token_seconds)
        self.rounds.append(timings)


def session_name(id: str) -> str:
    """On the nodes, where cached system prompts are sessions too."""
    if not id:
        raise InvalidArgument("a session needs an id")
    limits.require_short("a session's id", id, limits.NAME_CHARACTERS)
    return f"caller:{id}"


def _session(given: api.Session) -> api.Session:
    if not given.id and not given.HasField("ttl_seconds"):
        return given
    seconds = given.ttl_seconds if given.HasField("ttl_seconds") else _DEFAULT_SESSION_SECONDS
    if not 0 < seconds <= limits.SESSION_SECONDS:
        raise InvalidArgument(
            f"a session's time limit must be above 0 and at most {limits.SESSION_SECONDS} s, not {seconds:g}"
        )
    return api.Session(id=session_name(given.id), ttl_seconds=seconds)
