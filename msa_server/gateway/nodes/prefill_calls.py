"""Makes a call that needs a prefill node, and first gives that node the bank's router if it lacks it."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from msa_core.errors import RouterMissing
from msa_core.proto import node
from msa_core.rpc.peers import Peers
from msa_core.rpc.services import PrefillService, pieces
from msa_core.runtime.tasks import stream_of
from msa_server.gateway.catalog import banks
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.member import Member

Result = TypeVar("Result")


class PrefillCaller:
    def __init__(self, cluster: Cluster, peers: Peers, catalog: Database) -> None:
        self._cluster = cluster
        self._peers = peers
        self._catalog = catalog

    async def call(self, member: Member, router: str, call: Callable[[PrefillService], Awaitable[Result]]) -> Result:
        """`router` is the hash of the router that the call uses, if any."""
        prefill = self._peers.prefill(member.address)
        with self._cluster.calling(member):
            async with member.waits.waiting():
                try:
                    return await call(prefill)
                except RouterMissing:
                    data = await self._catalog.read(banks.router, router)
                await load_router(prefill, data)
                return await call(prefill)


async def load_router(prefill: PrefillService, data: bytes) -> None:
    await prefill.load_router(stream_of(node.LoadRouterRequest(data=piece) for piece in pieces(data)))
