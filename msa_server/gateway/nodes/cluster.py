"""Which nodes there are, and whether they are fit to serve."""

import asyncio
import contextlib
import logging
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from typing import Final

from msa_core.checkpoint.fingerprint import Fingerprint, require_block_size
from msa_core.errors import Mismatch, MsaError, Unavailable
from msa_core.proto import api, node
from msa_core.rpc.peers import Peers
from msa_core.runtime.tasks import all_of, cancel
from msa_core.runtime.waits import Waits
from msa_server.gateway.catalog.topology import ShardRecord, State
from msa_server.gateway.nodes.discovery import Discovery
from msa_server.gateway.nodes.member import Member

log = logging.getLogger(__name__)

_PROBE_SECONDS = 10
_PROBE_INTERVAL_SECONDS = 1.0
_GAUGES: Final = (
    "kv_blocks_in_use",
    "requests_running",
    "requests_waiting",
    "load_tokens",
    "chunks",
    "stats",
    "memory_stats",
)


class Cluster:
    """Nodes are given by address alone, and say what role and shard they have."""

    def __init__(
        self,
        peers: Peers,
        targets: Sequence[str],
        fingerprint: Fingerprint,
        read_shards: Callable[[], Awaitable[dict[int, ShardRecord]]],
    ) -> None:
        self.members: list[Member] = []
        # As of the last refresh.
        self.shards: dict[int, ShardRecord] = {}
        # The dtype and the block size, unless set, are those of the first node to report them.
        self.fingerprint = fingerprint
        # Work that any memory node may have a part in. It is given up when one gets stuck, to be redone without it.
        self.memory_work = Waits()
        self._block_size = 0
        self._discovery = Discovery(targets)
        self._read_shards = read_shards
        self._peers = peers

    def for_model(self, fingerprint: Fingerprint) -> "Cluster":
        """The same nodes as another model finds them: it shares the memory nodes, and the rest are mismatched."""
        other = Cluster(self._peers, [], fingerprint, self._read_shards)
        other._discovery = self._discovery
        return other

    async def watch(self) -> None:
        """Each node is probed on its own, so that a silent one delays nobody's verdict."""

        async def every_interval(work: Callable[[], Awaitable[object]]) -> None:
            while True:
                await asyncio.sleep(_PROBE_INTERVAL_SECONDS)
                await work()

        try:
            await all_of([every_interval(self._refresh), every_interval(self._begin_probes)])
        finally:
            await cancel(*(member.probe for member in self.members if member.probe))

    @contextlib.contextmanager
    def calling(self, member: Member, tokens: int) -> Iterator[None]:
        """Counts the call's tokens as load. After a failure the node is probed at once: a dead one fails its
        calls so quickly that it would otherwise look the least loaded."""
        member.tokens += tokens
        try:
            yield
        except Unavailable:
            self._begin_probe(member)
            raise
        finally:
            member.tokens -= tokens

    def meet(self, addresses: Sequence[str]) -> None:
        """The next probe tells what they are."""
        self._discovery.add(addresses)

    def forget(self, addresses: Sequence[str]) -> None:
        self._discovery.remove(addresses)

    async def identify(self, address: str) -> api.NodeStatus:
        try:
            return (await self._ask(address, node.InfoRequest())).status
        except TimeoutError as error:
            raise Unavailable(str(error)) from None

    async def probe(self) -> None:
        """All of them, afresh."""
        await self._refresh()
        await all_of(map(self._probe, self.members))

    def gap(self) -> MsaError | None:
        """Why the cluster can't answer, if it can't."""
        shards = [shard for shard, record in self.shards.items() if record.state != State.DRAINED]
        needs = [("prefill", None), ("decode", None), *(("memory", shard) for shard in shards)]
        return next((self._lack(*need) for need in needs if not self.healthy(*need)), None)

    def healthy(self, role: str, shard: int | None = None) -> list[Member]:
        return [member for member in self._known(role, shard) if member.status.healthy]

    def twin_of(self, member: Member) -> Member | None:
        """The prefill node of a node of both roles."""
        twins = (other for other in self.members if other.as_prefill and other.address == member.address)
        return next(twins, None) if member.both_roles else None

    def adapters(self) -> dict[str, str]:
        """The digests, by name, of those that both a prefill and a decode node have. Healthy nodes go first."""
        found: dict[str, str] = {}
        for among in (self._known, self.healthy):
            prefill, decode = (
                {a for m in among(role, None) if not m.mismatched for a in m.adapters.items()}
                for role in ("prefill", "decode")
            )
            found.update(sorted(prefill & decode))
        return found

    def warnings(self) -> list[str]:
        """The healthy nodes' own, and one for each role whose nodes don't all compute alike."""
        found = [text for member in self.members if member.status.healthy for text in member.warnings]
        for role in ("prefill", "decode"):
            kinds: defaultdict[str, list[str]] = defaultdict(list)
            for member in self.healthy(role):
                kinds[member.status.arithmetic].append(member.address)
            if len(kinds) > 1:
                each = "; ".join(f"{kind} at {', '.join(addresses)}" for kind, addresses in kinds.items())
                found.append(
                    f"the {role} nodes differ, so their answers may, and no request moves between them: {each}"
                )
        return found

    async def require(self, role: str, shard: int | None = None) -> list[Member]:
        """The healthy nodes of a role. It looks again before giving up, so one failure is no ban."""
        if not self.healthy(role, shard):
            if not self._known(role, shard):
                await self._refresh()
            probes = {self._begin_probe(m) for m in self.members if not m.status.role or m in self._known(role, shard)}
            while probes and not self.healthy(role, shard):
                _, probes = await asyncio.wait(probes, return_when=asyncio.FIRST_COMPLETED)
        if members := self.healthy(role, shard):
            return members
        raise self._lack(role, shard)

    async def replicas(self, shard: int) -> node.Shard:
        """In random order, to spread the reads. Last come those that are down, which may be back when needed."""
        members = await self.require("memory", shard)
        members = random.sample(members, len(members)) + [m for m in self._known("memory", shard) if m not in members]
        return node.Shard(index=shard, addresses=[member.address for member in members])

    async def _refresh(self) -> None:
        with contextlib.suppress(MsaError):  # Without the catalog, the shards are those we know.
            self.shards = await self._read_shards()
        added = [a for record in self.shards.values() if record.state != State.DRAINED for a in record.nodes or ()]
        addresses = dict.fromkeys([*await self._discovery.addresses(), *added])
        known = {member.address: member for member in self.members if not member.as_prefill}
        members = [known.get(address) or Member(address) for address in addresses]
        self.members = members + [twin for member in members if (twin := self.twin_of(member))]
        for member in known.values():
            if member.address not in addresses and member.status.healthy:
                log.info("a node has left", extra={"fields": member.fields})

    async def _begin_probes(self) -> None:
        for member in self.members:
            self._begin_probe(member)

    def _begin_probe(self, member: Member) -> asyncio.Task[None]:
        if member.probe is None or member.probe.done():
            member.probe = asyncio.create_task(self._probe(member))
        return member.probe

    async def _probe(self, member: Member) -> None:
        began, tokens, reply, problem, stuck = time.monotonic(), member.tokens, None, "", False
        try:
            reply = await self._ask(member.address, self._question_for(member))
            problem, stuck = reply.status.problem, bool(reply.status.problem)
            self._admit(reply, f"the {reply.status.role} node at {member.address}")
        except (MsaError, TimeoutError) as error:
            problem, stuck = str(error), isinstance(error, TimeoutError)
        if began < member.probed_at:
            return
        was_healthy = member.status.healthy
        member.probed_at, member.mismatched = began, bool(reply and problem and not stuck)
        if reply:
            member.status, member.epoch, member.adapters = reply.status, reply.epoch, dict(reply.adapters)
            member.tokens_then = max(tokens, member.tokens)
            member.both_roles = reply.both_roles
            member.setbacks = reply.setbacks
            member.warnings = [f"the {reply.status.role} node at {member.address}: {text}" for text in reply.warnings]
            if (stats := member.status.stats).prefix_cache_queries:
                stats.prefix_cache_hit_rate = stats.prefix_cache_hits / stats.prefix_cache_queries
        for gauge in () if reply else _GAUGES:  # What it held when it last answered may be long gone.
            member.status.ClearField(gauge)
        member.status.address, member.status.healthy, member.status.problem = (member.address, not problem, problem)
        if was_healthy and problem:
            log.warning("a node is lost: %s", problem, extra={"fields": member.fields})
        elif not was_healthy and not problem:
            log.info("a node has joined", extra={"fields": member.fields})
        if stuck:
            member.waits.give_up(reason := f"the {member.status.role} node at {member.address} is stuck: {problem}")
            if was_healthy and member.status.role == "memory":
                self.memory_work.give_up(reason)
        if member.both_roles and not self.twin_of(member):
            self.members = [*self.members, twin := Member(member.address, as_prefill=True)]
            await self._probe(twin)

    def _question_for(self, member: Member) -> node.InfoRequest:
        request = node.InfoRequest(caught_up_epoch=member.caught_up_epoch, as_prefill=member.as_prefill)
        if (
            member.status.role == "decode" and not member.mismatched
        ):  # One of both roles takes KV only from those of one.
            sources = [other for other in self.healthy("prefill") if not (other.both_roles and member.both_roles)]
            request.prefill_addresses.extend(source.address for source in sources)
        return request

    async def _ask(self, address: str, request: node.InfoRequest) -> node.InfoResponse:
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                return await self._peers.node(address).info(request)
        except TimeoutError:
            raise TimeoutError(f"{address} didn't answer in {_PROBE_SECONDS} s") from None

    def _admit(self, info: node.InfoResponse, name: str) -> None:
        if info.status.role == "memory":
            if not info.epoch:  # It would store writes without their stamps, and then be rebuilt.
                raise Mismatch(f"{name} runs an older release")
            return
        theirs = Fingerprint.from_proto(info.fingerprint)
        self.fingerprint.require(theirs, "the cluster", name)
        require_block_size(self._block_size or info.block_size, info.block_size, "the cluster", name)
        self.fingerprint, self._block_size = replace(self.fingerprint, dtype=theirs.dtype), info.block_size

    def _known(self, role: str, shard: int | None) -> list[Member]:
        return [m for m in self.members if m.status.role == role and shard in (None, m.status.shard)]

    def _lack(self, role: str, shard: int | None) -> MsaError:
        suspects = self._known(role, shard) or [member for member in self.members if not member.status.role]
        what = f"no {role} node is serving" + ("" if shard is None else f" shard {shard}")
        if not suspects:
            return Unavailable(what)
        suspect = min(suspects, key=lambda member: member.mismatched)
        return (Mismatch if suspect.mismatched else Unavailable)(f"{what}: {suspect.status.problem}")
