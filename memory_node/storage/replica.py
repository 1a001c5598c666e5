"""This node's copy of one bank's shard: keeps the folder and the memory in step."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from memory_node.storage import compaction
from memory_node.storage.placement import Placement
from memory_node.storage.recovery import recover
from memory_node.storage.segment import Segment
from memory_node.storage.shard import Shard
from memory_node.storage.stored import Stored
from msa_core.errors import Corrupt, Unavailable
from msa_core.runtime.worker import Worker

Result = TypeVar("Result")

# How recent a check of a segment must be before its content goes to another node, and at all.
_EXPORT_SECONDS = 60
_SCRUB_SECONDS = 24 * 3600


class Replica:
    """Shield the calls that change it: one that stopped halfway would leave the disk and the memory at odds."""

    def __init__(
        self, folder: Path, name: str, placement: Placement, worker: Worker, on_setback: Callable[[], None]
    ) -> None:
        self.shard = Shard(name, placement)
        self.loaded = False
        self.lock = asyncio.Lock()
        self._folder = folder
        self._name = name
        self._placement = placement
        self._worker = worker
        self._on_setback = on_setback
        self._dropped = False
        # Sound segments beyond a damaged one, which wait for the gap to be filled.
        self._stranded: list[Stored] = []

    @property
    def gap_end(self) -> int | None:
        return self._stranded[0].segment.after if self._stranded else None

    async def load(self) -> None:
        async with self._changing():
            if not self.loaded and not self._dropped:
                await self._reload()

    async def append(self, segment: Segment) -> None:
        async with self._changing():
            if self.loaded and segment.after == self.shard.position:
                self.shard.check(segment)
                await self._apply(await asyncio.to_thread(Stored.create, self._folder, segment))
                await self._adopt()

    async def read(self, job: Callable[[Shard], Result]) -> Result:
        """On the worker. If it meets damage, another replica may answer while this one is repaired."""
        shard = self.shard
        try:
            return await self._worker.run(job, shard)
        except Corrupt as error:
            await asyncio.shield(self._fall_back(shard))
            raise Unavailable(f"{self._name} is being repaired: {error}") from None

    async def export(self, numbers: Iterable[int]) -> dict[int, list[Tensor]]:
        async with self._changing():
            stays = {number: found[0] for number, found in self.shard.stays_of(numbers).items()}
            for stored in {stay.part.stored for stay in stays.values()}:
                await asyncio.to_thread(stored.verify, _EXPORT_SECONDS)
            return {number: list(stay.tensors().values()) for number, stay in stays.items()}

    async def compact(self, horizon: int, thorough: bool) -> bool:
        """Rewrites one run of segments, or else checks one. False if there was nothing to do."""
        async with self._changing():
            shard = self.shard
            if span := compaction.choose(shard.parts, horizon, thorough):
                inputs = [part.stored for part in shard.parts[span]]
                segment = await asyncio.to_thread(compaction.merge, shard, span, horizon)
                merged = await asyncio.to_thread(Stored.create, self._folder, segment)
                await asyncio.to_thread(merged.keys, self._placement.rounds_keys)  # For its sidecar.
                await self._worker.run(shard.replace, span, merged, horizon)
                await asyncio.to_thread(_delete, inputs)
                return True
            checks = (part.stored.scrub(_SCRUB_SECONDS) for part in shard.parts)
            return thorough and await asyncio.to_thread(any, checks)

    async def drop(self) -> None:
        """For good. Calls that were waiting for it find it empty, and change nothing."""
        async with self._changing():
            if self._dropped:
                return
            await self._worker.run(self.shard.release)
            self.shard, self.loaded, self._stranded = Shard(self._name, self._placement), False, []
            if self._folder.exists():
                await asyncio.to_thread(shutil.rmtree, self._folder)
            self._dropped = True

    @contextlib.asynccontextmanager
    async def _changing(self) -> AsyncIterator[None]:
        """On finding damage it falls back to before it, and the gateway sends what it then lacks."""
        async with self.lock:
            try:
                yield
            except Corrupt:
                await self._reload()
                self._on_setback()
                raise
            except OSError as error:
                raise Unavailable(f"can't use {self._folder.parent}: {error.strerror}") from None

    async def _reload(self) -> None:
        self._stranded = await asyncio.to_thread(recover, self._folder, self._placement.reads_lazily)
        await self._worker.run(self.shard.release)
        self.shard, self.loaded = Shard(self._name, self._placement), False
        await self._adopt()
        self.loaded = True

    async def _adopt(self) -> None:
        while self._stranded and self._stranded[0].segment.after <= self.shard.position:
            stored = self._stranded.pop(0)
            if stored.segment.after == self.shard.position:
                for later in self._stranded[1:2]:
                    await asyncio.to_thread(later.prefetch_sidecar)
                await self._apply(stored)
            else:
                await asyncio.to_thread(stored.delete)

    async def _apply(self, stored: Stored) -> None:
        keys = await asyncio.to_thread(stored.keys, self._placement.rounds_keys)
        await self._worker.run(self.shard.apply, stored, keys)

    async def _fall_back(self, damaged: Shard) -> None:
        async with self._changing():
            if self.shard is damaged:
                await self._reload()
                self._on_setback()


def _delete(segments: Iterable[Stored]) -> None:
    for stored in segments:
        stored.delete()
