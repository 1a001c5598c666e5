"""The decode loop: schedule, carry out the transfers, run one step for all, hand out the tokens.

Everything but `_step` runs on the event loop, so the scheduler needs no lock. Only `_step` touches
the pool, one step at a time.
"""

import asyncio
import contextlib
import time
from collections.abc import Collection, Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor

from decode_node.choosing import Row, choose, rows_of
from decode_node.pool import Pool
from decode_node.request import Request
from decode_node.runner import forward
from decode_node.speculation.draft_model import DraftModel
from decode_node.speculation.speculator import Speculation
from msa_core.engine.block_pool import BlockManager
from msa_core.engine.kv_cache_manager import Residency, Transfer
from msa_core.engine.policy import PREFILL_FIRST_SECONDS, Policy
from msa_core.engine.scheduler import Limits, Scheduler
from msa_core.engine.sequence import Sequence, State, Work
from msa_core.engine.sizing import step_tokens
from msa_core.errors import Exhausted, InvalidArgument
from msa_core.models.loader import Model
from msa_core.proto import api, node
from msa_core.runtime.worker import Worker
from msa_core.sampling.params import Stopping
from msa_core.settings import NodeSettings


class Engine:
    def __init__(self, model: Model, settings: NodeSettings, worker: Worker) -> None:
        if settings.draft_model and not settings.speculation:
            raise InvalidArgument("--draft-model is of no use with --no-speculation")
        draft_model = DraftModel(settings.draft_model, model, settings) if settings.draft_model else None
        self.pool = pool = Pool(model, settings)  # It takes what the weights leave.
        self.policy = Policy.named(settings.scheduling)
        self.stats = api.EngineStats()
        watermark, prefill_first = int(settings.kv_watermark * pool.total), self.policy is Policy.PREFILL_FIRST
        self.scheduler = Scheduler(
            Residency(BlockManager(pool.total, pool.block_size), pool.swap_total, settings.prefix_cache),
            Limits(step_tokens(model, settings), watermark=watermark, prefill_first=prefill_first),
        )
        self._model = model
        self._speculation = Speculation(draft_model, worker) if settings.speculation else None
        self._max_waiting = settings.max_waiting
        self._worker = worker
        self._requests: dict[Sequence, Request] = {}
        self._wake = asyncio.Event()

    @contextlib.contextmanager
    def holding(self, request: Request, parent: Request | None = None) -> Iterator[bool]:
        """The request is queued, and then holds its blocks, for exactly as long as the block runs.

        Yields True if it has its parent's blocks instead, and so needs no prefill.
        """
        sequence = request.sequence
        try:
            if len(self.scheduler.waiting) >= self._max_waiting:
                raise Exhausted(f"a decode node has {self._max_waiting} requests waiting, which is its limit", 1.0)
            if not (forked := bool(parent and self.scheduler.fork(parent.sequence, sequence))):
                self.scheduler.add(sequence)
        except (InvalidArgument, Exhausted):
            self.stats.requests_refused += 1
            raise
        self._requests[sequence] = request
        try:
            self._admit(self.scheduler.admit())
            self.stats.requests_delayed += sequence.state is State.ABSENT
            yield forked
        finally:
            del self._requests[sequence]
            self.scheduler.remove(sequence)
            self._admit(self.scheduler.admit())

    def receive(self, request: Request, layer: int, kv: Tensor) -> None:
        """Takes what it lacked of one layer of the prompt's KV."""
        if layer >= self._model.checkpoint.depth or not self.pool.holds(kv):
            raise InvalidArgument(f"KV of shape {list(kv.shape)} and {kv.dtype} doesn't fit layer {layer}")
        self.scheduler.received(request.sequence, layer, len(kv), kv)
        self.stats.handoff_bytes += kv.nbytes
        self._admit(self.scheduler.admit())

    def arrived(self, request: Request) -> None:
        self.scheduler.arrived(request.sequence)
        request.supplied.set()
        self._wake.set()

    def begin(self, request: Request, prefilled: node.Prefilled, first: node.Token | None) -> None:
        """Its KV has arrived for the first time. `first` follows the prompt, unless it came with tokens."""
        self.arrived(request)
        prefilled.room = request.sequence.room
        request.sender.send(node.Event(prefilled=prefilled))
        if first:
            request.emit([first])

    async def first_token(self, request: Request, state: Collection[float]) -> node.Token:
        """From the prompt's last hidden state."""
        decoder, row = self._model.decoder, Row(request, request.first_position, [])
        if len(state) != decoder.config.hidden_size:
            raise InvalidArgument(f"a hidden state of {len(state)} numbers doesn't fit this model")

        def step() -> node.Token:
            return choose(decoder, torch.tensor([list(state)], dtype=decoder.dtype, device=decoder.device), [row])[0]

        return await self._worker.run(step)

    async def rewind(self, request: Request, keep: int, token_ids: list[int], stopping: Stopping) -> None:
        self._model.checkpoint.require_tokens(token_ids)
        while not request.supplied.is_set():  # The KV that is on its way is that of the tokens as they are.
            await request.supplied.wait()
        goes_on = self.scheduler.rewind(request.sequence, keep, token_ids, stopping)
        request.lookup.rewrite(keep, token_ids)
        request.sender.send(node.Event(rewound=node.Rewound(full=not goes_on)))
        self._wake.set()

    async def run(self) -> None:
        scheduler = self.scheduler
        while True:
            await self._wake.wait()
            await self._worker.prompts.give_way(PREFILL_FIRST_SECONDS)
            if self._speculation:
                await self._speculation.prepare(self._requests.values())
            self._admit(scheduler.make_way())
            batch = [(work, self._requests[work.sequence]) for work in self._with_drafts(scheduler.schedule())]
            transfers, scheduler.residency.transfers = scheduler.residency.transfers, []
            self._wake.clear()
            if not transfers and not batch:
                continue
            rows = [row for work, request in batch for row in rows_of(work, request)]
            try:
                self._conclude(batch, await self._worker.run(self._step, transfers, batch, rows))
            except Exception as error:
                # If a transfer failed, nothing in the pool can be trusted.
                self._fail(list(self._requests) if transfers else [work.sequence for work, _ in batch], error)
            self._wake.set()

    def _with_drafts(self, batch: list[Work]) -> list[Work]:
        if not self._speculation:
            return batch
        return self.scheduler.extend(batch, self._speculation.drafts([self._requests[w.sequence] for w in batch]))

    def _step(self, transfers: list[Transfer], batch: list[tuple[Work, Request]], rows: list[Row]) -> list[node.Token]:
        """A token for each row. Empties `transfers` once they are done."""
        for transfer in transfers:
            self.pool.carry_out(transfer)
        transfers.clear()
        if not batch:
            return []
        began, works, requests = time.perf_counter(), [w for w, _ in batch], [r for _, r in batch]
        positions, adapters = [r.first_position for r in requests], [r.adapter for r in requests]
        tokens = choose(self._model.decoder, forward(self._model, self.pool, works, positions, adapters), rows)
        if self._speculation and all(len(work.token_ids) == 1 for work in works):
            self._speculation.costs.observe(len(rows), time.perf_counter() - began)
        return tokens

    def _conclude(self, batch: list[tuple[Work, Request]], tokens: list[node.Token]) -> None:
        self.stats.steps += bool(batch)
        self.stats.chunked_steps += not all(work.samples for work, _ in batch)
        remaining = iter(tokens)
        for work, request in batch:
            own = list(islice(remaining, 1 + len(work.draft)))
            if not work.stale:
                accepted = request.emit(own, work.draft) if work.samples else 0
                self.scheduler.computed(work, accepted)
                self.stats.draft_tokens += len(work.draft)
                self.stats.accepted_tokens += accepted

    def _admit(self, sequences: Iterable[Sequence]) -> None:
        for request in (self._requests[sequence] for sequence in sequences if sequence.state is State.RECEIVING):
            request.supplied.clear()
            request.admitted.set()
        self._wake.set()

    def _fail(self, sequences: list[Sequence], error: Exception) -> None:
        for sequence in sequences:
            if request := self._requests.get(sequence):
                self.scheduler.remove(sequence)
                request.outbox.put_nowait(error)
        self.scheduler.blocks.reset()
