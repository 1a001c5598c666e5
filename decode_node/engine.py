"""The decode loop: schedule, carry out the transfers, run one step for all, hand out the tokens.

Everything but `_step` runs on the event loop, so the scheduler needs no lock. Only `_step` touches
the pool, one step at a time.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, zip_longest

from torch import Tensor

from decode_node.pool import Pool
from decode_node.runner import forward
from decode_node.speculation import Lookup, StepCosts
from msa_core.blocks import BlockManager
from msa_core.errors import Exhausted, InvalidArgument
from msa_core.model.loader import Model
from msa_core.policy import PREFILL_FIRST_SECONDS, Policy
from msa_core.proto import api, node
from msa_core.residency import Residency, Transfer
from msa_core.rpc.tensors import frames_of
from msa_core.sampler import sample
from msa_core.sampling import Sampling, Stopping
from msa_core.scheduler import Limits, Scheduler
from msa_core.sequence import Finish, Sequence, State, Work
from msa_core.settings import NodeSettings
from msa_core.sizing import step_tokens
from msa_core.worker import Worker

_REASONS = {None: None, Finish.STOP: api.FINISH_REASON_STOP, Finish.LENGTH: api.FINISH_REASON_LENGTH}


@dataclass(eq=False)
class Request:
    sequence: Sequence
    sampling: Sampling
    # Of the first token after the prompt.
    first_position: int
    lookup: Lookup
    return_logits: bool = False
    # As in its Start, and the tokens that wait for that.
    stream_tokens: int = 0
    unsent: list[node.Token] = field(default_factory=list)
    # Set when it has blocks that a prefill node must fill, and the other while it hasn't.
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    supplied: asyncio.Event = field(default_factory=asyncio.Event)
    # Bounded by the sequence's room, so the loop never waits for a reader. None wakes the reader.
    outbox: asyncio.Queue[node.GenerateResponse | Exception | None] = field(default_factory=asyncio.Queue)


class Engine:
    def __init__(self, model: Model, settings: NodeSettings, worker: Worker) -> None:
        self.pool = pool = Pool(model, settings)
        self.policy = Policy.named(settings.scheduling)
        self.stats = api.EngineStats()
        watermark, prefill_first = int(settings.kv_watermark * pool.total), self.policy is Policy.PREFILL_FIRST
        self.scheduler = Scheduler(
            Residency(BlockManager(pool.total, pool.block_size), pool.swap_total, settings.prefix_cache),
            Limits(step_tokens(model, settings), watermark=watermark, prefill_first=prefill_first),
        )
        self._model = model
        self._costs = StepCosts() if settings.speculation else None
        self._max_waiting = settings.max_waiting
        self._worker = worker
        self._requests: dict[Sequence, Request] = {}
        self._wake = asyncio.Event()

    @contextlib.contextmanager
    def holding(self, request: Request) -> Iterator[None]:
        """The request is queued, and then holds its blocks, for exactly as long as the block runs."""
        sequence = request.sequence
        try:
            if len(self.scheduler.waiting) >= self._max_waiting:
                raise Exhausted(f"a decode node has {self._max_waiting} requests waiting, which is its limit", 1.0)
            self.scheduler.add(sequence)
        except (InvalidArgument, Exhausted):
            self.stats.requests_refused += 1
            raise
        self._requests[sequence] = request
        try:
            self._admit(self.scheduler.admit())
            self.stats.requests_delayed += sequence.state is State.ABSENT
            yield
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

    def emit(self, request: Request, tokens: list[node.Token], draft: Iterable[int] = ()) -> int:
        """Records and sends sampled tokens, as far as the first that the draft didn't foresee. Returns how many it did.

        The prefill node's first token starts the decoding.
        """
        sequence, unsent, accepted = request.sequence, request.unsent, 0
        for token, guess in zip_longest(tokens, draft):
            if reason := _REASONS[sequence.append(token.id)]:
                token.finish_reason = reason
            request.lookup.append(token.id)
            unsent.append(token)
            if token.id != guess or sequence.finished:
                break
            accepted += 1
        if len(unsent) >= request.stream_tokens or len(unsent) == sequence.generated == 1 or sequence.finished:
            # Logits are too large to share a message.
            together = request.stream_tokens and not request.return_logits
            for *earlier, last in [unsent] if together else ([token] for token in unsent):
                request.outbox.put_nowait(node.GenerateResponse(token=last, earlier=earlier))
            unsent.clear()
        return accepted

    async def rewind(self, request: Request, keep: int, token_ids: list[int], stopping: Stopping) -> None:
        self._model.checkpoint.require_tokens(token_ids)
        while not request.supplied.is_set():  # The KV that is on its way is that of the tokens as they are.
            await request.supplied.wait()
        goes_on = self.scheduler.rewind(request.sequence, keep, token_ids, stopping)
        request.lookup.rewrite(keep, token_ids)
        request.unsent.clear()
        request.outbox.put_nowait(node.GenerateResponse(rewound=node.Rewound(full=not goes_on)))
        self._wake.set()

    async def run(self) -> None:
        scheduler = self.scheduler
        while True:
            await self._wake.wait()
            await self._worker.prompts.give_way(PREFILL_FIRST_SECONDS)
            self._admit(scheduler.make_way())
            batch = [(work, self._requests[work.sequence]) for work in self._with_drafts(scheduler.schedule())]
            transfers, scheduler.residency.transfers = scheduler.residency.transfers, []
            self._wake.clear()
            if not transfers and not batch:
                continue
            try:
                self._conclude(batch, await self._worker.run(self._step, transfers, batch))
            except Exception as error:
                # If a transfer failed, nothing in the pool can be trusted.
                self._fail(list(self._requests) if transfers else [work.sequence for work, _ in batch], error)
            self._wake.set()

    def _with_drafts(self, batch: list[Work]) -> list[Work]:
        if not self._costs:
            return batch
        odds = self._costs.least_odds(len(batch))
        return self.scheduler.extend(batch, [self._requests[work.sequence].lookup.draft(odds) for work in batch])

    def _step(self, transfers: list[Transfer], batch: list[tuple[Work, Request]]) -> list[node.Token]:
        """A token for each row of `forward`. Empties `transfers` once they are done."""
        for transfer in transfers:
            self.pool.carry_out(transfer)
        transfers.clear()
        if not batch:
            return []
        began = time.perf_counter()
        logits = forward(self._model, self.pool, [w for w, _ in batch], [r.first_position for _, r in batch])
        rows = [
            (request, request.first_position + work.start + len(work.token_ids) + i)
            for work, request in batch
            for i in range(1 + len(work.draft))
        ]
        tokens = sample(logits, [request.sampling for request, _ in rows], [position for _, position in rows])
        if self._costs and all(len(work.token_ids) == 1 for work, _ in batch):
            self._costs.observe(len(rows), time.perf_counter() - began)
        return [
            node.Token(id=token, logits=frames_of(logits[row]) if request.return_logits else None)
            for row, (token, (request, _)) in enumerate(zip(tokens, rows, strict=True))
        ]

    def _conclude(self, batch: list[tuple[Work, Request]], tokens: list[node.Token]) -> None:
        self.stats.steps += bool(batch)
        self.stats.chunked_steps += not all(work.samples for work, _ in batch)
        remaining = iter(tokens)
        for work, request in batch:
            own = list(islice(remaining, 1 + len(work.draft)))
            if not work.stale:
                accepted = self.emit(request, own, work.draft) if work.samples else 0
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
