"""Queues prompts and runs them in batches, first come first served."""

import asyncio

from msa_core.model.loader import Model
from msa_core.proto import node
from msa_core.rpc.peers import Peers
from msa_core.rpc.services import Stream
from msa_core.tasks import running
from msa_core.worker import Worker
from prefill_node.batch import Batch, Job
from prefill_node.encoder import batch_tokens, packs
from prefill_node.forward import prefix_cache


class Engine:
    def __init__(self, model: Model, peers: Peers, worker: Worker) -> None:
        self.waiting: list[Job] = []
        self.running: list[Job] = []
        self._model = model
        self._peers = peers
        self._worker = worker
        self._prefixes = prefix_cache(model)
        self._arrived = asyncio.Event()
        self._batch: asyncio.Task[None] | None = None

    async def submit(self, job: Job) -> Stream[node.PrefillResponse]:
        """The job's messages, up to the one with its round. Closing the stream abandons the job."""
        self.waiting.append(job)
        self._arrived.set()
        try:
            while True:
                message = await job.outbox.get()
                if isinstance(message, Exception):
                    raise message
                yield message
                if message.HasField("round"):
                    return
        finally:
            job.abandoned = True
            if job in self.waiting:
                self.waiting.remove(job)
            if self._batch and all(other.abandoned for other in self.running):
                self._batch.cancel()

    async def run(self) -> None:
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            while self.waiting:
                self.running = self._take_batch()
                async with running(self._run_batch(self.running)) as self._batch:
                    await asyncio.wait([self._batch])
                self.running = []

    def _take_batch(self) -> list[Job]:
        alike = [job for job in self.waiting if job.kind == self.waiting[0].kind]
        jobs = alike[next(packs([job.prompt.token_ids for job in alike], batch_tokens(self._model)))]
        self.waiting = [job for job in self.waiting if job not in jobs]
        return jobs

    async def _run_batch(self, jobs: list[Job]) -> None:
        try:
            await Batch(jobs, self._model, self._prefixes, self._peers, self._worker).run()
        except Exception as error:
            for job in jobs:
                job.outbox.put_nowait(error)
