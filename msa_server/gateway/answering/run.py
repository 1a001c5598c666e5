"""Starts one request's rounds on the nodes, and keeps its accounts over all of them."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator

from msa_core.errors import InvalidArgument
from msa_core.proto import api, node
from msa_core.runtime.precedence import Precedence
from msa_core.sampling.params import Stopping
from msa_server import limits
from msa_server.gateway.answering.modes import Modes
from msa_server.gateway.answering.view import View
from msa_server.gateway.monitoring import Monitor
from msa_server.gateway.nodes.attempts import Pins, Refresh
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.nodes.generation import Generation
from msa_server.gateway.nodes.inbox import TokenBatch
from msa_server.gateway.text.model import ServedModel

_DEFAULT_SESSION_SECONDS = 600


class Run:
    def __init__(
        self,
        model: ServedModel,
        nodes: Dispatcher,
        monitor: Monitor,
        questions: Precedence,
        request: api.AskRequest | api.GenerateRequest,
        modes: Modes,
        refresh: Refresh | None,
        began: float,
    ) -> None:
        self.model = model
        self.modes = modes
        # Of the last round.
        self.prompt_ids: list[int] = []
        self.prompt_scores: api.PromptScores | None = None
        self.usage = api.Usage()
        self.rounds: list[api.RoundTimings] = []
        self._nodes = nodes
        self._monitor = monitor
        self._questions = questions
        self._refresh = refresh
        self._priority = limits.require_between("priority", request.priority, -limits.PRIORITY, limits.PRIORITY)
        self._session = _session(request.session)
        self._cache_salt = request.cache_salt
        self._pins: Pins = {}
        self._max_round_tokens = request.stopping.max_round_tokens or modes.max_tokens
        # Generated before this round.
        self._earlier_tokens = 0
        self._cached_slots = 0
        self._is_one_stream = modes.choices == 1 and not modes.asked.beams
        self._timings = api.Timings()
        self._began = began
        self._last_token = 0.0

    @property
    def tokens_left(self) -> int:
        """Of the request's budget and of this round's, which all choices share until they fork."""
        budget = min(self.modes.max_tokens, self._earlier_tokens + self._max_round_tokens)
        return budget - self.usage.completion_tokens

    def begin_round(self) -> None:
        """Renews the budget of a round."""
        self._earlier_tokens = self.usage.completion_tokens

    def urgency(self) -> node.Urgency:
        age, begun = time.perf_counter() - self._began, bool(self._timings.first_token_seconds)
        return node.Urgency(priority=self._priority, age_seconds=age, begun=begun)

    def stopping(self, *also: int) -> Stopping:
        return Stopping(self.tokens_left, self.modes.stop_token_ids.union(also))

    def for_fork(self, settings: node.Start, max_tokens: int) -> node.Start:
        """Adds when the fork stops, and how urgent it is."""
        stopping = Stopping(max_tokens, self.modes.stop_token_ids)
        settings.MergeFrom(node.Start(stopping=stopping.to_proto(), urgency=self.urgency()))
        return settings

    def text_ids(self, batch: TokenBatch) -> list[int]:
        """Without a stop token, which is no part of the text. A node sends nothing after one."""
        return batch.ids[:-1] if batch.ids[-1] in self.modes.stop_token_ids else batch.ids

    def count_tokens(self, count: int) -> None:
        """For generated tokens that came together, and are kept. No time passed between them."""
        if not count:
            return
        monitor = self._monitor
        now = time.perf_counter()
        if self._is_one_stream:
            if self.usage.completion_tokens:
                monitor.between_tokens.observe(now - self._last_token)
            for _ in range(count - 1):
                monitor.between_tokens.observe(0)
        monitor.generated_tokens.inc(count)
        self.usage.completion_tokens += count
        self._last_token = now

    def spelled(self, token: api.ScoredToken) -> api.ScoredToken:
        """Gives it and its alternatives their text."""
        token.text = self.model.tokenizer.decode([token.id])
        for alternative in token.top:
            alternative.text = self.model.tokenizer.decode([alternative.id])
        return token

    @contextlib.asynccontextmanager
    async def generate(self, prompt: node.Prompt, stopping: Stopping | None = None) -> AsyncIterator[Generation]:
        """By default it runs to the end if the request is plain, and otherwise only waits to be forked."""
        modes, self.prompt_ids = self.modes, list(prompt.token_ids)
        self.model.checkpoint.require_positions(prompt.first_position + len(prompt.token_ids))
        modes.require_small(self.model.checkpoint, len(prompt.token_ids))
        start = node.Start(
            prompt=prompt,
            sampling=modes.sampling.to_proto(),
            stopping=(stopping or (self.stopping() if modes.plain else Stopping(1))).to_proto(),
            urgency=self.urgency(),
            prompt_logprobs=modes.prompt_logprobs,
        )
        start.prompt.MergeFrom(node.Prompt(session=self._session, adapter=modes.adapter, salt=self._cache_salt))
        async with contextlib.AsyncExitStack() as stack:
            with self.prefilling() as timings:
                generation = await stack.enter_async_context(self._nodes.generate(start, self._refresh, self._pins))
            self._count_round(prompt, generation.prefilled, timings)
            if modes.prompt_logprobs is not None:
                self.prompt_scores = await asyncio.to_thread(self._score_prompt, generation.prefilled)
            began = time.perf_counter()
            try:
                yield generation
            finally:
                timings.decode_seconds = time.perf_counter() - began
                self.usage.moves += generation.family.moves
                self._monitor.migrations.inc(generation.family.moves)

    @contextlib.contextmanager
    def prefilling(self) -> Iterator[api.RoundTimings]:
        """What it yields has the block's time afterwards."""
        began, timings = time.perf_counter(), api.RoundTimings()
        with self._questions.urgent():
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
        self._monitor.finished(self._timings, len(self.rounds))
        return self._timings

    def _score_prompt(self, prefilled: node.Prefilled) -> api.PromptScores:
        logprobs = [token.logprob for token in prefilled.prompt]
        tokens = map(self.spelled, [api.ScoredToken(id=self.prompt_ids[0]), *prefilled.prompt])
        return api.PromptScores(tokens=tokens, loss=-sum(logprobs) / len(logprobs) if logprobs else None)

    def _count_round(self, prompt: node.Prompt, prefilled: node.Prefilled, timings: api.RoundTimings) -> None:
        monitor, tokens = self._monitor, len(prompt.prefix_ids) + len(prompt.token_ids)
        timings.routing_seconds = min(prefilled.routing_seconds, timings.prefill_seconds)
        timings.prefill_seconds -= timings.routing_seconds
        self._timings.queue_seconds += min(prefilled.queue_seconds, timings.prefill_seconds)
        self.usage.prompt_tokens += tokens
        monitor.prompt_tokens.inc(tokens)
        self._cached_slots += prefilled.cached_slots
        self.usage.cached_tokens = self._cached_slots // self.model.checkpoint.depth
        if not self.rounds:
            self._timings.first_token_seconds = time.perf_counter() - self._began
            monitor.first_token.observe(self._timings.first_token_seconds)
        self.rounds.append(timings)


class Runs:
    def __init__(
        self, model: ServedModel, cluster: Cluster, nodes: Dispatcher, monitor: Monitor, questions: Precedence
    ) -> None:
        self._model = model
        self._cluster = cluster
        self._nodes = nodes
        self._monitor = monitor
        self._questions = questions

    async def begin(self, request: api.AskRequest | api.GenerateRequest, view: View | None, began: float) -> Run:
        """Checks how the request decodes. `view` is the bank that it reads, and `began` when it arrived."""
        native = isinstance(request, api.AskRequest) and view is not None and view.native
        modes = await Modes.of(self._model, self._cluster, request, native)
        refresh = view.refresh if view else None
        return Run(self._model, self._nodes, self._monitor, self._questions, request, modes, refresh, began)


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
