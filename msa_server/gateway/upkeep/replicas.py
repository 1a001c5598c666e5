"""Asks a bank's replicas how far they are, and empties those whose history isn't the catalog's."""

import contextlib
import logging
from typing import NamedTuple

from msa_core.errors import Unavailable, quoted
from msa_core.proto import node
from msa_core.runtime.tasks import all_of, any_of
from msa_server.gateway.catalog import history
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.context import Context
from msa_server.gateway.member import Member

log = logging.getLogger(__name__)


class Replica(NamedTuple):
    shard: int
    address: str
    # Its node's, before it was asked.
    epoch: int
    position: int = 0
    # Where a stretch must end, for the replica to regain the sound segments beyond a damaged one.
    gap_end: int | None = None


async def replicas_of(context: Context, bank: Bank) -> list[Replica]:
    """The healthy replicas of the bank's shards, at least one of each."""
    by_shard = await all_of(_of_shard(context, bank, shard) for shard in bank.shards)
    return [replica for replicas in by_shard for replica in replicas]


async def sources_of(context: Context, bank: Bank) -> list[str]:
    """The addresses of whichever replicas can be read."""
    addresses = []
    for shard in bank.shards:
        with contextlib.suppress(Unavailable):
            addresses += [replica.address for replica in await _of_shard(context, bank, shard)]
    return addresses


async def _of_shard(context: Context, bank: Bank, shard: int) -> list[Replica]:
    return await any_of(_ask(context, bank, member) for member in await context.cluster.require("memory", shard))


async def _ask(context: Context, bank: Bank, member: Member) -> Replica:
    empty = Replica(member.status.shard, member.address, member.epoch)
    memory = context.nodes.memory(member.address)
    reply = await memory.position(node.PositionRequest(bank=bank.to_proto()))
    if not reply.position or reply.mark == await context.catalog.read(history.mark_at, bank.uuid, reply.position):
        return empty._replace(position=reply.position, gap_end=reply.gap_end if reply.HasField("gap_end") else None)

    log.warning("shard %d holds another history of %s than the catalog, and is rebuilt", empty.shard, quoted(bank.name))
    # Caches know passages by number. They go first, so that a failure here is met again.
    await context.nodes.evict(node.EvictRequest(banks=[bank.uuid]))
    await memory.drop(node.DropRequest(uuids=[bank.uuid]))
    return empty
