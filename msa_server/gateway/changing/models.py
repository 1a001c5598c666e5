"""The models that this gateway serves: one, or two while the catalog records a change."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Protocol, TypeVar

from msa_core.checkpoint import Checkpoint
from msa_core.errors import Mismatch
from msa_core.runtime.tasks import all_of, cancel, running
from msa_server.gateway.banks.presence import LONGEST_REQUEST_SECONDS
from msa_server.gateway.catalog import banks, model_change
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.model_change import Model, ModelChange, Phase
from msa_server.gateway.nodes.member import Member
from msa_server.gateway.serving import Serving, Shared
from msa_server.gateway.text.model import ServedModel
from msa_server.progress import open_checkpoint

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class ModelNodes(Protocol):
    """A launcher's prefill and decode nodes. Both calls return their addresses."""

    @property
    def start_model(self) -> Callable[[Checkpoint], Awaitable[list[str]]]: ...
    @property
    def stop_model(self) -> Callable[[Checkpoint], Awaitable[list[str]]]: ...


class ServedModels:
    def __init__(self, shared: Shared, first: Serving, launcher: ModelNodes | None) -> None:
        self.current = first
        self.next: Serving | None = None
        # As of the last refresh.
        self.change: ModelChange | None = None
        self._shared = shared
        self._launcher = launcher
        self._refreshing = asyncio.Lock()
        self._dismissals: dict[Serving, asyncio.Event] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def all(self) -> list[Serving]:
        return [self.current, self.next] if self.next else [self.current]

    @property
    def members(self) -> list[Member]:
        """Every node, as the model that it belongs to finds it."""
        found: dict[tuple[str, bool], Member] = {}
        for member in (member for serving in self.all for member in serving.cluster.members):
            place = (member.address, member.as_prefill)
            if place not in found or found[place].mismatched:
                found[place] = member
        return list(found.values())

    def adapters(self) -> set[str]:
        return {name for serving in self.all for name in serving.cluster.adapters()}

    async def probe(self) -> None:
        await all_of(serving.cluster.probe() for serving in self.all)

    @contextlib.asynccontextmanager
    async def background(self) -> AsyncIterator[None]:
        try:
            await self._start(self.current)
            yield
        finally:
            await cancel(*self._tasks)

    @contextlib.contextmanager
    def held(self) -> Iterator[Serving]:
        """For a call: neither model is closed while the block runs. It yields the current one."""
        with self.current.held(), self.next.held() if self.next else contextlib.nullcontext():
            yield self.current

    def holder_of(self, bank: Bank) -> Serving | None:
        return next((serving for serving in self.all if serving.directory.serves(bank)), None)

    async def find(self, name: str, may_be_new: bool = False) -> tuple[Serving, Bank]:
        """A bank, with the model that encoded it."""
        bank = await self.current.directory.bank(name, may_be_new)
        if not self.holder_of(bank):
            await self.refresh()
            bank = await self.current.directory.bank(name, may_be_new)
        serving = self.holder_of(bank) or self.current
        serving.directory.require_served(bank)
        return serving, bank

    async def writing(self, name: str, write: Callable[[Serving], Awaitable[Result]]) -> Result:
        """Writes with the model that has the bank or would make it, and again if it has just passed to another."""
        serving = await self._writer_of(name)
        try:
            return await write(serving)
        except Mismatch:
            await self.refresh()
            if (successor := await self._writer_of(name)) is serving:
                raise
        return await write(successor)

    def wake(self) -> None:
        """After a write, which must be encoded, and copied to its bank's twin."""
        self.current.indexer.rounds.wake()
        if self.next:
            self.next.indexer.rounds.wake()
            self.next.keeper.rounds.wake()

    async def refresh(self) -> None:
        """Opens and closes models as the catalog says. That may take a download."""
        async with self._refreshing:
            self.change = change = await self._shared.catalog.read(model_change.read)
            if change and change.is_under_way:
                current = await self._serving_of(change.old, change.nodes)
                self._become(current, await self._serving_of(change.new, change.nodes))
            elif change and change.old.matches(self.current.cluster.fingerprint):
                self._become(await self._serving_of(change.new, change.nodes), None)
            else:
                self._become(self.current, None)

    async def _writer_of(self, name: str) -> Serving:
        if not self.next:
            return self.current
        if bank := await self._shared.catalog.read(banks.find, name):
            return self.holder_of(bank) or self.current
        return self.current if self.change and self.change.phase == Phase.TRIAL else self.all[-1]

    async def _serving_of(self, wanted: Model, addresses: list[str]) -> Serving:
        for serving in self.all:
            if wanted.matches(serving.cluster.fingerprint):
                if self.change and self.change.is_under_way:
                    serving.cluster.meet(addresses)
                return serving

        checkpoint = await asyncio.to_thread(open_checkpoint, wanted.name, wanted.revision)
        model = await asyncio.to_thread(ServedModel.load, checkpoint, self._shared.settings.answer_prompt)
        wanted.fingerprint.require(model.fingerprint, "the model that was added", "the one that this gateway finds")
        stored = await self._shared.catalog.read(banks.every)
        dtype = next((bank.fingerprint.dtype for bank in stored if wanted.matches(bank.fingerprint)), "")
        cluster = self.current.cluster.for_model(replace(model.fingerprint, dtype=dtype))
        cluster.meet(await self._launcher.start_model(checkpoint) if self._launcher and not addresses else addresses)
        serving = Serving(self._shared, model, cluster)
        await self._start(serving)
        return serving

    def _become(self, current: Serving, following: Serving | None) -> None:
        if current is not self.current:
            log.warning("the model is now %s", current.model.checkpoint.name)
        self.current, self.next = current, following
        for serving in self._dismissals.keys() - self.all:
            self._dismissals.pop(serving).set()

    async def _start(self, serving: Serving) -> None:
        await serving.cluster.probe()
        self._dismissals[serving] = dismissed = asyncio.Event()
        self._tasks.add(task := asyncio.create_task(self._keep(serving, dismissed), context=contextvars.Context()))
        task.add_done_callback(self._tasks.discard)

    async def _keep(self, serving: Serving, dismissed: asyncio.Event) -> None:
        async with running(serving.run()):
            await dismissed.wait()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(serving.await_unused(), LONGEST_REQUEST_SECONDS)
        if self._launcher:
            serving.cluster.forget(await self._launcher.stop_model(serving.model.checkpoint))
