"""Sends a plan's requests at their times."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Callable, Sequence

from msa_core.errors import MsaError, NotFound
from msa_core.runtime.tasks import all_of
from msa_server.bench.outcome import Backend, Failed, Outcome, now
from msa_server.bench.workload import Work

log = logging.getLogger(__name__)

_DELETES_AT_ONCE = 16


class Runner:
    def __init__(self, backend: Backend, concurrency: int | None, timeout: float) -> None:
        self._backend = backend
        self._slots = asyncio.Semaphore(concurrency) if concurrency else contextlib.nullcontext()
        self._timeout = timeout
        self._written: list[str] = []

    async def run(self, plan: Sequence[Work], on_done: Callable[[int], None] = lambda _: None) -> list[Outcome]:
        """A plan without times is a closed loop. Otherwise waiting for a slot, or for the harness, is latency."""
        start, closed = now(), not any(work.at for work in plan)
        outcomes: list[Outcome] = []

        async def send(work: Work) -> None:
            outcome = Outcome(work, start + work.at, 0.0 if closed else now() - start - work.at)
            async with self._slots:
                outcome.began = now() if closed else outcome.began
                await self._send(outcome)
            outcomes.append(outcome)
            on_done(len(outcomes))

        try:
            async with asyncio.TaskGroup() as requests:
                for work in plan:
                    if (wait := start + work.at - now()) > 0:
                        await asyncio.sleep(wait)
                    requests.create_task(send(work))
        finally:
            await self._clean_up()
        return sorted(outcomes, key=lambda outcome: outcome.began)

    async def _send(self, outcome: Outcome) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                if outcome.work.is_write:
                    self._written.append(id := f"msa-bench/{uuid.uuid4().hex}")
                    await self._backend.write(id, outcome.work.text)
                else:
                    await self._backend.ask(outcome)
        except TimeoutError:
            outcome.status, outcome.problem = "TIMEOUT", f"it took more than {self._timeout:g} s"
        except (Failed, MsaError) as error:
            outcome.status = error.status if isinstance(error, Failed) else error.code.name
            outcome.problem = str(error)
        outcome.ended = now()

    async def _clean_up(self) -> None:
        """A write that failed may still have been stored."""
        ids, self._written = iter(self._written), []
        left = []

        async def delete() -> None:
            for id in ids:
                try:
                    await asyncio.wait_for(self._backend.delete(id), self._timeout)
                except (Failed, MsaError, TimeoutError) as error:
                    if not isinstance(error, NotFound) and getattr(error, "status", "") != "404":
                        left.append(id)

        await all_of(delete() for _ in range(_DELETES_AT_ONCE))
        if left:
            log.warning("%d documents may be left in the bank, with ids such as %s", len(left), left[0])
