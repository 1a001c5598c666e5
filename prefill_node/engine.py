"""Queues prompts, and runs them in batches in the order that the policy gives."""

import asyncio
import contextlib
from bisect import insort
from dataclasses import dataclass
from operator import attrgetter

from msa_core.errors import Exhausted
from msa_core.proto import node
from msa_core.rpc.services import Stream
from msa_core.runtime.tasks import cancel
from msa_core.telemetry import tracing
from prefill_node.batch import Batch, Resources
from prefill_node.encoding.encoder import packs
from prefill_node.job import Job

# A batch that is overtaken keeps its states while it waits.
_MAX_BATCHES = 4


@dataclass(eq=False)
class _Running:
    # In order of rank.
    jobs: list[Job]
    task: asyncio.Task[None]


class Engine:
    def __init__(self, resources: Resources, max_waiting: int) -> None:
        self._max_waiting = max_waiting
        self.waiting: list[Job] = []
        self._resources = resources
        # Only the last takes steps. Each of the others was overtaken by the one after it.
        self._batches: list[_Running] = []
        self._changed = asyncio.Event()
        self._ended = asyncio.Event()

    @property
    def running(self) -> list[Job]:
        return [job for batch in self._batches for job in batch.jobs]

    async def submit(self, job: Job) -> Stream[node.PrefillResponse]:
        """The job's messages, up to the one with its round. Closing the stream abandons the job."""
        if len(self.waiting) >= self._max_waiting:
            self._resources.stats.requests_refused += 1
            raise Exhausted(f"a prefill node has {self._max_waiting} prompts waiting, which is its limit", 1.0)
        insort(self.waiting, job, key=attrgetter("rank"))
        self._changed.set()
        try:
            with self._resources.worker.prompts.urgent() if job.urgent else contextlib.nullcontext():
                while not isinstance(message := await job.outbox.get(), Exception):
                    yield message
                    if message.HasField("prefilled"):
                        return
            raise message
        finally:
            job.abandoned = True
            if job in self.waiting:
                self.waiting.remove(job)
            for batch in self._batches:
                if all(other.abandoned for other in batch.jobs):
                    batch.task.cancel()

    async def run(self) -> None:
        try:
            while True:
                await self._changed.wait()
                self._changed.clear()
                if self.waiting and len(self._batches) < _MAX_BATCHES and self._outranks(self.waiting[0]):
                    self._start(self._take_batch())
        finally:
            await cancel(*(batch.task for batch in self._batches))

    def _outranks(self, job: Job) -> bool:
        return not self._batches or job.rank < self._batches[-1].jobs[0].rank

    def _take_batch(self) -> list[Job]:
        """As many of the first job's kind as one step holds, and at least that job."""
        alike = [job for job in self.waiting if job.kind == self.waiting[0].kind]
        jobs = alike[next(packs([range(len(job.prompt.chain)) for job in alike], self._resources.step_tokens))]
        self.waiting = [job for job in self.waiting if job not in jobs]
        return jobs

    def _start(self, jobs: list[Job]) -> None:
        async def turn() -> None:
            while self._batches[-1].jobs is not jobs:
                await self._ended.wait()

        async def run() -> None:
            try:
                with tracing.span("prefill batch", tracing.parents_of(parent for job in jobs for parent in job.traces)):
                    await Batch(jobs, self._resources, turn).run()
            except Exception as error:
                for job in jobs:
                    job.outbox.put_nowait(error)

        def end(_: object) -> None:
            self._batches.remove(batch)
            self._ended.set()
            self._ended = asyncio.Event()
            self._changed.set()

        self._resources.stats.overtakes += bool(self._batches)
        self._batches.append(batch := _Running(jobs, asyncio.create_task(run())))
        batch.task.add_done_callback(end)
