"""Brings every replica up to its bank's log, fitting the router first where one is needed.

It keeps nothing that it can't find again by asking the replicas, so the same loop serves a first
load, a load that was interrupted, and a replica that lost its disk.
"""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from msa_core.errors import Mismatch, MsaError, NotFound, Unavailable, describe, quoted
from msa_core.proto import api, node
from msa_core.tasks import all_of
from msa_server.gateway.calibration import SAMPLE_TOKENS, fit_request
from msa_server.gateway.catalog import banks, log
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.context import Context

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 1.0
# How long a writer waits for missing nodes before it hears of them.
_PATIENCE_SECONDS = 15.0
# A stretch is sized to take about this long, so that documents become visible steadily on a
# laptop, and segments aren't tiny on a GPU.
_STRETCH_SECONDS = 2.0
_MIN_TOKENS, _MAX_TOKENS = 2048, 1 << 18


@dataclass
class BankState:
    # The lowest position among the healthy replicas, once known.
    reached: int | None = None
    progress: api.Progress | None = None
    # The log's length when `progress` was last totalled.
    totalled_at: int = 0
    problem: MsaError | None = None
    problem_since: float = 0.0
    # Loads still arriving. The router waits for them, to be fitted on a fair sample.
    loads: int = 0
    deleted: bool = False


class Indexer:
    def __init__(self, context: Context) -> None:
        self.states: defaultdict[str, BankState] = defaultdict(BankState)
        self._context = context
        self._wake = asyncio.Event()
        self._stepped = asyncio.Condition()
        self._stretch_tokens = _MIN_TOKENS
        # The deleted banks that each memory node has been told of.
        self._dropped: defaultdict[str, set[str]] = defaultdict(set)

    def wake(self) -> None:
        self._wake.set()

    @contextlib.contextmanager
    def loading(self, bank: Bank) -> Iterator[None]:
        self.states[bank.uuid].loads += 1
        try:
            yield
        finally:
            self.states[bank.uuid].loads -= 1
            self.wake()

    async def wait(self, bank: Bank, version: int) -> None:
        """Until `version` is visible and on every healthy replica."""
        state, began = self.states[bank.uuid], time.monotonic()
        self.wake()
        async with self._stepped:
            while (state.reached or 0) < version:
                if state.deleted:
                    raise NotFound(f"the bank {quoted(bank.name)} was deleted meanwhile")
                await self._stepped.wait()
                waited = time.monotonic() - max(began, state.problem_since)
                if (error := state.problem) and (not isinstance(error, Unavailable) or waited > _PATIENCE_SECONDS):
                    raise type(error)(f"the change is stored, but not visible yet: {error}")

    async def forget(self, bank: Bank) -> None:
        """After a bank's deletion: fails those who wait for it, and erases it from the healthy replicas."""
        self.states[bank.uuid].deleted = True
        async with self._stepped:
            self._stepped.notify_all()
        await self._drop_deleted()

    async def _drop_deleted(self) -> None:
        deleted = set(await self._context.catalog.read(banks.deleted))
        for member in self._context.cluster.healthy("memory"):
            if untold := deleted - self._dropped[member.address]:
                with contextlib.suppress(Unavailable):  # It is tried again at the next pass.
                    await self._context.nodes.drop(member.address, untold)
                    self._dropped[member.address] |= untold

    async def run(self) -> None:
        while True:
            self._wake.clear()
            worked = False
            try:
                for bank in await self._context.catalog.read(banks.every):
                    worked |= await self._try_step(bank)
                await self._drop_deleted()
            except MsaError as error:
                logger.warning("%s", error)
            if not worked:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_IDLE_SECONDS):
                        await self._wake.wait()

    async def _try_step(self, bank: Bank) -> bool:
        state, worked = self.states[bank.uuid], False
        try:
            worked, state.problem = await self._step(bank, state), None
        except Exception as error:
            if state.problem is None:
                state.problem_since = time.monotonic()
                if not isinstance(error, MsaError):
                    logger.exception("indexing the bank %s failed", quoted(bank.name))
            state.problem = error if isinstance(error, MsaError) else MsaError(describe(error))
        if state.deleted:  # During the step, whose append may have landed after the drop.
            self._dropped.clear()
        async with self._stepped:
            self._stepped.notify_all()
        return worked

    async def _step(self, bank: Bank, state: BankState) -> bool:
        """Does one piece of the bank's pending work. False if there is none."""
        if not bank.version:
            return False
        if not bank.router and not self._context.checkpoint.native:
            if not state.loads:
                await self._adapt(bank, state)
            return not state.loads

        positions = await self._positions(bank)
        after = min(positions.values())
        if after > bank.visible_version:
            await self._context.catalog.write(log.mark_visible, bank, after)
        state.reached = after
        if after >= bank.version:
            state.progress = None
            return False

        if not state.progress or state.progress.stage != "encoding":
            state.progress, state.totalled_at = api.Progress(stage="encoding"), 0
        if state.totalled_at != bank.version:
            backlog = await self._context.catalog.read(log.backlog, bank, after)
            state.progress.total_tokens, state.totalled_at = (state.progress.done_tokens + backlog.tokens, bank.version)

        # The replicas furthest behind go first, as far as the next ones, and then they go together.
        behind: defaultdict[int, list[str]] = defaultdict(list)
        for (shard, address), position in positions.items():
            if position == after:
                behind[shard].append(address)
        until = min([bank.version, *(position for position in positions.values() if position > after)])
        state.progress.done_tokens += await self._encode(bank, behind, after, until)
        return True

    async def _positions(self, bank: Bank) -> dict[tuple[int, str], int]:
        replicas = [
            (shard, member.address)
            for shard in bank.shards
            for member in await self._context.cluster.require("memory", shard)
        ]
        positions = await all_of(self._context.nodes.position(address, bank.to_proto()) for _, address in replicas)
        if max(positions) > bank.version and max(positions) > (await self._context.bank(bank.name)).version:
            raise Mismatch(f"a shard of {quoted(bank.name)} is ahead of the catalog; delete the shards to rebuild them")
        return dict(zip(replicas, positions, strict=True))

    async def _adapt(self, bank: Bank, state: BankState) -> None:
        sample = await self._context.catalog.read(log.sample, bank, SAMPLE_TOKENS)
        request = await asyncio.to_thread(fit_request, bank, sample, self._context.templates)
        total = sum(len(passage.ids) for passage in request.passages)

        def report(done: int) -> None:
            state.progress = api.Progress(stage="adapting", done_tokens=done, total_tokens=total)

        report(0)
        await self._context.catalog.write(banks.set_router, bank, await self._context.nodes.fit_router(request, report))

    async def _encode(self, bank: Bank, replicas: dict[int, list[str]], after: int, until: int) -> int:
        """Sends the replicas the next stretch of the log. Returns the tokens in it."""
        catalog, began = self._context.catalog, time.monotonic()
        changes, through = await catalog.read(log.stretch, bank, list(replicas), after, until, self._stretch_tokens)
        parts = await asyncio.to_thread(self._by_shard, changes, replicas)
        response = await self._context.nodes.encode(
            node.EncodeRequest(bank=bank.to_proto(), after=after, through=through, changes=parts)
        )
        if response.failed:
            await catalog.write(log.mark_failed, bank, dict(response.failed))
            for number, reason in response.failed.items():
                logger.warning("passage %d of %s can't be encoded: %s", number, quoted(bank.name), reason)

        tokens = sum(len(passage.token_ids) for part in parts for passage in part.passages)
        if tokens >= _MIN_TOKENS:
            rate = tokens / (time.monotonic() - began)
            self._stretch_tokens = min(max(int(rate * _STRETCH_SECONDS), _MIN_TOKENS), _MAX_TOKENS)
        return tokens

    def _by_shard(self, changes: list[log.Change], replicas: dict[int, list[str]]) -> list[node.ShardChanges]:
        parts = {
            shard: node.ShardChanges(shard=node.Shard(index=shard, addresses=addresses))
            for shard, addresses in replicas.items()
        }
        for version, shard, removal, passage in changes:
            if removal:
                parts[shard].removals.add(number=passage.number, version=version)
            else:
                token_ids = self._context.templates.passage(passage.number, passage.titled)
                parts[shard].passages.add(number=passage.number, version=version, token_ids=token_ids)
        return list(parts.values())
