"""The decode loop: admit, write what has arrived, run one step for all, hand out the tokens.

Everything but `_step` runs on the event loop, so the scheduler needs no lock. Only `_step` writes
to the pool, one step at a time. That is why a request's blocks can be freed the moment it ends,
even under a running step: their next owner's first write comes in a later one.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from decode_node.pool import Pool
from decode_node.runner import forward
from msa_core.blocks import BlockManager
from msa_core.errors import InvalidArgument
from msa_core.model.loader import Model
from msa_core.proto import api, node
from msa_core.rpc.tensors import frames_of
from msa_core.sampler import sample
from msa_core.sampling import Sampling, Stopping
from msa_core.scheduler import Finish, Scheduler, Sequence, State, Work
from msa_core.worker import Worker

_REASONS = {None: None, Finish.STOP: api.FINISH_REASON_STOP, Finish.LENGTH: api.FINISH_REASON_LENGTH}


@dataclass(eq=False)
class Request:
    sequence: Sequence
    sampling: Sampling
    # Of the first token after the prompt.
    first_position: int
    return_logits: bool = False
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    # Bounded by the sequence's room, so the loop never waits for a reader. None wakes the reader.
    outbox: asyncio.Queue[node.GenerateResponse | Exception | None] = field(default_factory=asyncio.Queue)


class Engine:
    def __init__(self, model: Model, pool: Pool, worker: Worker) -> None:
        self.scheduler = Scheduler(BlockManager(pool.total, pool.block_size))
        self._model = model
        self._pool = pool
        self._worker = worker
        self._requests: dict[Sequence, Request] = {}
        self._arrivals: list[tuple[Sequence, int, Tensor]] = []
        self._wake = asyncio.Event()

    @contextlib.contextmanager
    def holding(self, request: Request) -> Iterator[None]:
        """The request is queued, and then holds its blocks, for exactly as long as the block runs."""
        self.scheduler.add(request.sequence)
        self._requests[request.sequence] = request
        try:
            self._admit()
            yield
        finally:
            del self._requests[request.sequence]
            self.scheduler.remove(request.sequence)
            self._admit()

    def receive(self, request: Request, layer: int, kv: Tensor) -> None:
        """Takes one layer of the prompt's KV."""
        config = self._model.decoder.config
        if layer >= config.depth or kv.shape[1:] != config.slot_shape or kv.dtype != self._model.decoder.dtype:
            raise InvalidArgument(f"KV of shape {list(kv.shape)} and {kv.dtype} doesn't fit layer {layer}")
        self.scheduler.received(request.sequence, layer, len(kv))
        self._arrivals.append((request.sequence, layer, kv))
        self._admit()
        self._wake.set()

    def emit(self, request: Request, token: node.Token) -> None:
        """Records a sampled token and sends it. The prefill node's first one starts the decoding."""
        if reason := _REASONS[self.scheduler.advance(request.sequence, token.id)]:
            token.finish_reason = reason
        request.outbox.put_nowait(node.GenerateResponse(token=token))
        self._wake.set()

    def rewind(self, request: Request, keep: int, token_ids: list[int], stopping: Stopping) -> None:
        self._model.checkpoint.require_tokens(token_ids)
        goes_on = self.scheduler.rewind(request.sequence, keep, token_ids, stopping)
        request.outbox.put_nowait(node.GenerateResponse(rewound=node.Rewound(full=not goes_on)))
        self._wake.set()

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            # KV of a request that has ended is dropped: its blocks may be another's by now.
            arrivals = [arrival for arrival in self._arrivals if arrival[0].state is not State.REMOVED]
            self._arrivals = []
            batch = [(work, self._requests[work.sequence]) for work in self.scheduler.schedule()]
            if not arrivals and not batch:
                continue
            try:
                tokens = await self._worker.run(self._step, [(s.tables[i], kv) for s, i, kv in arrivals], batch)
            except Exception as error:
                self._fail({work.sequence for work, _ in batch} | {arrival[0] for arrival in arrivals}, error)
                continue
            for (work, request), token in zip(batch, tokens, strict=True):
                if not work.stale:
                    self.emit(request, token)

    def _step(self, arrivals: list[tuple[list[int], Tensor]], batch: list[tuple[Work, Request]]) -> list[node.Token]:
        for table, kv in arrivals:
            self._pool.fill(table, kv)
        if not batch:
            return []
        logits = forward(self._model, self._pool, [w for w, _ in batch], [r.first_position for _, r in batch])
        positions = [request.first_position + work.start + len(work.token_ids) for work, request in batch]
        tokens = sample(logits, [request.sampling for _, request in batch], positions)
        return [
            node.Token(id=token, logits=frames_of(logits[row]) if request.return_logits else None)
            for row, (token, (_, request)) in enumerate(zip(tokens, batch, strict=True))
        ]

    def _admit(self) -> None:
        for sequence in self.scheduler.admit():
            self._requests[sequence].admitted.set()

    def _fail(self, sequences: set[Sequence], error: Exception) -> None:
        for sequence in sequences & self._requests.keys():
            self.scheduler.halt(sequence)
            self._requests[sequence].outbox.put_nowait(error)
