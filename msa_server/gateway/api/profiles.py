"""The public call that profiles a node."""

from contextlib import aclosing

from msa_core.errors import InvalidArgument, NotFound, quoted
from msa_core.proto import api, node
from msa_core.rpc.peers import Peers
from msa_core.rpc.services import Stream
from msa_server.gateway.changing.models import ServedModels

_DEFAULT_SECONDS = 5.0


class ProfileCalls:
    def __init__(self, models: ServedModels, peers: Peers) -> None:
        self._models = models
        self._peers = peers

    async def profile_node(self, request: api.ProfileNodeRequest) -> Stream[api.ProfileNodeResponse]:
        seconds = request.seconds if request.HasField("seconds") else _DEFAULT_SECONDS
        service = self._peers.node(self._address_of(request.node))
        async with aclosing(service.profile(node.ProfileRequest(seconds=seconds))) as pieces:
            async for piece in pieces:
                yield api.ProfileNodeResponse(data=piece.data)

    def _address_of(self, name: str) -> str:
        members = self._models.members
        addresses = sorted(
            {member.address for member in members if name and name in (member.address, member.status.role)}
        )
        if not addresses:
            raise NotFound(f"no node has the address or the role {quoted(name)}; `msa status` lists them")
        if len(addresses) > 1:
            raise InvalidArgument(f"there are several {name} nodes, so give an address: {', '.join(addresses)}")
        return addresses[0]
