"""Which nodes there are, whether they are fit to serve, and how loaded they are."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Final

from msa_core.errors import Mismatch, MsaError, Unavailable
from msa_core.fingerprint import Fingerprint, require_block_size
from msa_core.proto import api, node
from msa_core.rpc.peers import Peers
from msa_core.tasks import all_of
from msa_server.gateway.catalog.topology import ShardRecord, State

_PROBE_SECONDS = 5
_PROBE_INTERVAL_SECONDS = 1.0
_GAUGES: Final = ("kv_blocks_in_use", "requests_running", "requests_waiting", "chunks", "stats")


@dataclass
class Member:
    address: str
    # The last that it reported, with our own verdict in `healthy` and `problem`.
    status: api.NodeStatus = field(default_factory=api.NodeStatus)
    mismatched: bool = False
    cache_epoch: int = 0
    # This gateway's calls in flight.
    calls: int = 0
    # Those that were, when it last reported.
    calls_then: int = 0

    @property
    def load(self) -> int:
        """Our own calls, which are exact, and other gateways' as of its last report."""
        return self.calls + max(0, self.status.requests_running + self.status.requests_waiting - self.calls_then)


class Cluster:
    """Nodes are given by address alone, and say what role and shard they have."""

    def __init__(
        self,
        peers: Peers,
        addresses: Sequence[str],
        fingerprint: Fingerprint,
        read_shards: Callable[[], Awaitable[dict[int, ShardRecord]]],
    ) -> None:
        self.members = [Member(address) for address in dict.fromkeys(addresses)]
        # As of the last probe.
        self.shards: dict[int, ShardRecord] = {}
        self._read_shards = read_shards
        self._given = set(addresses)
        # The dtype and the block size, unless set, are those of the first node to report them.
        self.fingerprint = fingerprint
        self._block_size = 0
        self._peers = peers
        self._suspicious = asyncio.Event()

    async def watch(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._suspicious.wait(), _PROBE_INTERVAL_SECONDS)
            self._suspicious.clear()
            await self.probe()

    @contextlib.contextmanager
    def calling(self, member: Member) -> Iterator[None]:
        """Counts the call as load. If it finds a node missing, all are probed at once: a dead node
        fails its calls so quickly that it would otherwise look the least loaded."""
        member.calls += 1
        try:
            yield
        except Unavailable:
            self._suspicious.set()
            raise
        finally:
            member.calls -= 1

    def meet(self, addresses: Sequence[str]) -> None:
        """Adds nodes for good. The next probe tells what they are."""
        self._given.update(addresses)
        self._enrol(addresses)

    async def identify(self, address: str) -> api.NodeStatus:
        if isinstance(reply := await self._ask(address), str):
            raise Unavailable(reply)
        return reply.status

    async def probe(self) -> None:
        with contextlib.suppress(Unavailable):  # Without the catalog, the nodes are those we know.
            self.shards = await self._read_shards()
        added = [a for record in self.shards.values() if record.state != State.DRAINED for a in record.nodes or ()]
        self.members = [member for member in self.members if member.address in self._given or member.address in added]
        self._enrol(added)
        members = list(self.members)
        earlier, replies = [m.calls for m in members], await all_of(self._ask(m.address) for m in members)
        for member, calls, reply in zip(members, earlier, replies, strict=True):
            problem, member.mismatched = "", False
            if isinstance(reply, str):
                problem = reply
                for gauge in _GAUGES:  # What it held when it last answered may be long gone.
                    member.status.ClearField(gauge)
            else:
                member.status, member.calls_then = reply.status, max(calls, member.calls)
                member.cache_epoch = reply.cache_epoch
                if (stats := member.status.stats).prefix_cache_queries:
                    stats.prefix_cache_hit_rate = stats.prefix_cache_hits / stats.prefix_cache_queries
                try:
                    self._admit(reply, f"the {reply.status.role} node at {member.address}")
                except Mismatch as error:
                    problem, member.mismatched = str(error), True
            member.status.address, member.status.healthy, member.status.problem = (member.address, not problem, problem)

    def gap(self) -> MsaError | None:
        """Why the cluster can't answer, if it can't."""
        shards = [shard for shard, record in self.shards.items() if record.state != State.DRAINED]
        needs = [("prefill", None), ("decode", None), *(("memory", shard) for shard in shards)]
        return next((self._lack(*need) for need in needs if not self.healthy(*need)), None)

    def healthy(self, role: str, shard: int | None = None) -> list[Member]:
        return [member for member in self._known(role, shard) if member.status.healthy]

    async def require(self, role: str, shard: int | None = None) -> list[Member]:
        """The healthy nodes of a role. It looks again before giving up, so one failure is no ban."""
        if not self.healthy(role, shard):
            await self.probe()
        if members := self.healthy(role, shard):
            return members
        raise self._lack(role, shard)

    async def replicas(self, shard: int) -> node.Shard:
        """In random order, to spread the reads."""
        members = await self.require("memory", shard)
        return node.Shard(index=shard, addresses=[m.address for m in random.sample(members, len(members))])

    def _enrol(self, addresses: Sequence[str]) -> None:
        known = {member.address for member in self.members}
        self.members += [Member(address) for address in dict.fromkeys(addresses) if address not in known]

    async def _ask(self, address: str) -> node.InfoResponse | str:
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                return await self._peers.node(address).info(node.InfoRequest())
        except MsaError as error:
            return str(error)
        except TimeoutError:
            return f"{address} didn't answer in {_PROBE_SECONDS} s"

    def _admit(self, info: node.InfoResponse, name: str) -> None:
        if info.status.role == "memory":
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
        return (Mismatch if suspects[0].mismatched else Unavailable)(f"{what}: {suspects[0].status.problem}")
