"""The step loop of prefill and decode nodes: schedule, launch, and hand out the results. It runs on one thread.

A request is added, and waits for blocks: in a handoff, first for the other node. On a decode node its owner is then
asked for its KV. Otherwise its tokens go through the layers here, and before each router layer its owner is asked
for memory while others compute. From then on each step gives it a token, until it finishes or its owner removes it.

On a GPU a step's results are read only after the next has been launched, so the device never waits for the
host. Whatever happened to a request in between, a stop, a rewind or a removal, voids its part of that next step.
"""

import logging
import time
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from msa_core.engine.executor import Executor, Launched
from msa_core.engine.model_runner import ModelRunner
from msa_core.engine.outbox import Outbox
from msa_core.engine.pressure import Pressure
from msa_core.engine.request import Called, NeedsKV, NeedsMemory, NeedsTurn, Request, Rewound, Token
from msa_core.engine.scheduler import Batch, Run, Scheduler
from msa_core.engine.sequence import Status
from msa_core.engine.speculator import Speculator
from msa_core.engine.stats import Counters
from msa_core.errors import Exhausted, InvalidArgument, Unavailable, trace
from msa_core.kv.headroom import Headroom
from msa_core.kv.keys import Selections
from msa_core.runtime.device import is_out_of_memory
from msa_core.sampling.params import Stopping
from msa_core.sampling.sampler import SamplerOutput

log = logging.getLogger(__name__)

_NO_GUESSES_SECONDS = 60


class EngineCore:
    def __init__(
        self,
        scheduler: Scheduler[Request],
        runner: ModelRunner,
        outbox: Outbox,
        counters: Counters,
        speculator: Speculator | None,
        overlaps: bool,
        explain: Callable[[Exception], Exception],
    ) -> None:
        """With `overlaps` a step is launched before the last is read. `explain` words errors for requests."""
        self.scheduler = scheduler
        self.runner = runner
        self.outbox = outbox
        self.counters = counters
        self.requests: set[Request] = set()
        self.pressure = Pressure()
        self._executor = Executor(runner, scheduler.kv.config)
        self._headroom = Headroom(runner.cache)
        self._speculator = speculator
        self._explain = explain
        self._layers = scheduler.kv.config.layers
        self._overlaps = overlaps
        self._in_flight: list[Launched] = []
        self._last_finished = 0.0
        self._guesses_from = 0.0

    def add(self, request: Request, parent: Request | None = None) -> None:
        """If it can share the blocks of `parent`, which has the same prompt, it needs no prefill."""
        self.requests.add(request)
        if parent and parent.announced:
            request.inherit(parent)
        if parent and self.scheduler.fork(parent, request):
            self.outbox.announce(request, self._layers)
            return
        try:
            self.scheduler.add(request)
        except (InvalidArgument, Exhausted):
            self.counters.requests_refused += 1
            raise
        if request.remote and request.parked and not request.finished:
            self.outbox.put(request, NeedsTurn(request.epoch, request.appended, request.memory_slots))
        self._admit_at_once(request)

    def unpark(self, request: Request) -> None:
        """The other node of its handoff is ready for it."""
        self.scheduler.unpark(request)
        self._admit_at_once(request)

    def remove(self, request: Request) -> None:
        self.requests.discard(request)
        self.scheduler.remove(request)
        request.steer = None  # It would keep the request in a reference cycle.

    def fail(self, requests: Iterable[Request], error: Exception) -> None:
        for request in list(requests):
            self.remove(request)
            self.outbox.put(request, error)

    def rewind(self, request: Request, keep: int, token_ids: list[int], stopping: Stopping) -> None:
        goes_on = self.scheduler.rewind(request, keep, token_ids, stopping)
        request.answering_since = time.perf_counter()
        self.outbox.put(request, Rewound(full=not goes_on))

    def take_memory(
        self, request: Request, epoch: int, memory: dict[int, list[Tensor]], whole: Selections | None
    ) -> None:
        """Answers `NeedsMemory` with each layer's passages and, after the last routing, the `whole` selections."""
        if request.epoch != epoch:
            return
        decoder = self.runner.model.decoder
        for layer, passages in memory.items():
            if any(kv.shape[1:] != decoder.config.slot_shape or kv.dtype != decoder.dtype for kv in passages):
                raise InvalidArgument(f"the bank's pooled K/V don't fit layer {layer}")
            if passages:
                kv = torch.cat(passages)
                self.scheduler.take_memory(request, layer, len(kv), kv)
        if whole is not None:
            request.keys.select(whole)
            request.router = None
        self.scheduler.resume(request)

    def kv_arrived(
        self, request: Request, epoch: int, memory_slots: list[int], selections: Selections, first_token: int | None
    ) -> None:
        """Answers `NeedsKV`. `first_token` follows the prompt, if the prefill node could choose it."""
        if request.epoch != epoch:
            return
        request.keys.select(selections)
        self.scheduler.arrived(request, memory_slots, with_token=first_token is not None)
        self.outbox.announce(request, self._layers)
        if first_token is not None:
            self.outbox.put(request, Token(first_token, request.append(first_token), None))

    def step(self) -> bool:
        """False if there was nothing to do, and will be nothing until another command."""
        began = time.perf_counter()
        if any(map(_needs_its_tokens, self._in_flight)):
            self._finish_in_flight()
        self._admit(preempting=True)
        self.outbox.flush()  # Other nodes can act on it during the step.
        batches = self.scheduler.schedule(time.monotonic())
        busy = bool(batches or self._in_flight or self.scheduler.kv.transfers)
        self._speculate(batches)
        self.carry_out_transfers()
        launched = [each for batch in batches for each in self._launch(batch)]
        self._finish_in_flight()
        self._in_flight = launched
        if not self._overlaps:
            self._finish_in_flight()
        self._count(batches, began)
        if not busy and not self.requests:
            self._headroom.keep(self.scheduler.pool.high_water)
        return busy

    def carry_out_transfers(self) -> None:
        transfers, self.scheduler.kv.transfers = self.scheduler.kv.transfers, []
        failure = None
        for transfer in transfers:
            try:
                self.runner.transfer(transfer)
            except Exception as error:
                failure = failure or self._explained(error)
        if failure:  # Nothing in the pool can be trusted.
            self.fail(self.requests, failure)
            self.scheduler.pool.reset()

    def _admit(self, preempting: bool) -> None:
        for request in self.scheduler.admit(preempting):
            if request.queue_seconds is None:
                request.queue_seconds = time.perf_counter() - request.arrived
            if request.status is Status.RECEIVING:
                held = self.scheduler.held_tokens(request)
                self.outbox.put(request, NeedsKV(request.epoch, request.appended, held, request.memory_slots))
        for request in self.scheduler.call():
            self.outbox.put(request, Called())

    def _admit_at_once(self, request: Request) -> None:
        self._admit(preempting=False)
        self.counters.requests_delayed += request in self.scheduler.waiting

    def _speculate(self, batches: list[Batch[Request]]) -> None:
        if not self._speculator or time.monotonic() < self._guesses_from:
            return
        runs = [run for batch in batches for run in batch.runs]
        budget = self.scheduler.step_tokens - sum(run.count for run in runs)
        if answers := [run for run in runs if run.completes and run.sequence.status is Status.DECODING]:
            try:
                drafts = self._speculator.drafts([run.sequence for run in answers])
            except Exception as error:  # Guesses only save time.
                self._explained(error)
                log.warning("speculation has failed, and is off for %d s: %s", _NO_GUESSES_SECONDS, trace(error))
                self._guesses_from = time.monotonic() + _NO_GUESSES_SECONDS
                return
            self.scheduler.speculate(answers, drafts, budget)

    def _launch(self, batch: Batch[Request]) -> list[Launched]:
        """If it fails, each run is launched alone, so that only those fail that would have alone."""
        batch.runs = [run for run in batch.runs if not run.void]
        if not batch.runs:
            return []
        try:
            launched = self._executor.launch(batch)
        except Exception as error:
            for run in batch.runs:
                run.sequence.blocks.uploaded = 0
            if is_out_of_memory(error):
                self._shed(batch, self._explained(error))
            elif len(batch.runs) > 1 and not isinstance(self._explained(error), Unavailable):
                return [each for run in batch.runs for each in self._launch(Batch(batch.layers, [run]))]
            else:
                self._fail_batch(batch, error)
            return []
        for run in batch.runs:
            self.scheduler.advance(run)
        return [launched]

    def _shed(self, batch: Batch[Request], error: Exception) -> None:
        """Gives up the batch's prompts, or else its last answer. The rest run again, in smaller steps."""
        requests = [run.sequence for run in batch.runs]
        shed = [request for request in requests if request.status is Status.PREFILLING] or requests[-1:]
        self.scheduler.shrink_steps(sum(run.count for run in batch.runs))
        self.counters.requests_shed += len(shed)
        log.warning("a step ran out of memory; %d request(s) were refused", len(shed))
        self.fail(shed, error)

    def _fail_batch(self, batch: Batch[Request], error: Exception) -> None:
        self.fail((run.sequence for run in batch.runs), self._explained(error))
        self.scheduler.pool.reset()

    def _explained(self, error: Exception) -> Exception:
        if is_out_of_memory(error):
            return Exhausted("a node has run out of memory", 1.0)
        return self._explain(error)

    def _finish_in_flight(self) -> None:
        in_flight, self._in_flight = self._in_flight, []
        for launched in in_flight:
            try:
                if launched.sampled:
                    self._hand_out_tokens(launched, launched.sampled.wait())
                elif launched.queries:
                    self._ask_for_memory(launched, launched.queries.wait())
            except Exception as error:
                self._fail_batch(launched.batch, error)
            self._last_finished = time.perf_counter()
        self.outbox.flush()

    def _ask_for_memory(self, launched: Launched, queries: list[Tensor]) -> None:
        by_run = dict(zip(launched.routing, queries, strict=True))
        for run in launched.batch.runs:
            if run.completes and not run.void:
                self.outbox.put(run.sequence, NeedsMemory(run.epoch, launched.batch.layers.stop, by_run.get(run)))

    def _hand_out_tokens(self, launched: Launched, output: SamplerOutput) -> None:
        runs = launched.batch.runs
        if self._speculator and all(run.count == 1 for run in runs):
            seconds = time.perf_counter() - max(launched.began, self._last_finished)
            self._speculator.observe(len(output.token_ids), seconds)
        guesses = launched.guesses.wait()[0].tolist() if launched.guesses else []
        row = 0
        for run in runs:
            if run.completes and not run.void:
                last_row = self._accept(run, output, row)
                run.sequence.foreseen = guesses[last_row : last_row + 1]
            row += run.completes + len(run.draft)

    def _accept(self, run: Run[Request], output: SamplerOutput, first_row: int) -> int:
        """Gives the request its tokens, as far as the first that its draft didn't foresee. Returns that one's row."""
        request = run.sequence
        self.outbox.announce(request, self._layers)
        accepted = 0
        while True:
            if failure := output.failures.get(first_row + accepted):
                self.fail([request], failure)
                return first_row
            token = output.token_ids[first_row + accepted]
            finish = request.append(token)
            if not request.steer:
                self.outbox.put(request, Token(token, finish, output.scores.get(first_row + accepted)))
            if finish or accepted == len(run.draft) or token != run.draft[accepted]:
                break
            accepted += 1
        self.scheduler.sampled(run, accepted)
        self.counters.draft_tokens += len(run.draft)
        self.counters.accepted_tokens += accepted
        if request.steer:
            request.steer(request, output.scores[first_row])
        return first_row + accepted

    def _count(self, batches: list[Batch[Request]], began: float) -> None:
        runs = [run for batch in batches for run in batch.runs]
        for request, delayed in self.pressure.note_step(began, time.perf_counter(), runs, self.requests):
            self.outbox.put(request, delayed)
        self.counters.steps += bool(runs)
        self.counters.chunked_steps += not all(run.completes for run in runs)
        self.counters.batched_requests += len(runs)
        self.counters.batch_fill = len(runs) / self.scheduler.kv.config.max_sequences


def _needs_its_tokens(launched: Launched) -> bool:
    """True if the next step can't be scheduled before this one's tokens are known."""
    return any(run.draft or run.sequence.constrained or run.sequence.steer for run in launched.batch.runs)
