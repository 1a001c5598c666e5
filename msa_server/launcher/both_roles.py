"""A prefill node and a decode node on one engine, behind one port."""

from decode_node.service import DecodeNode
from msa_core.proto import node
from prefill_node.service import PrefillNode


class BothRoles:
    """Their NodeService. It answers as the decode node, unless it is asked for the other."""

    def __init__(self, prefill: PrefillNode, decode: DecodeNode) -> None:
        self._prefill = prefill
        self._decode = decode
        self.evict = prefill.evict
        self.profile = prefill.profile

    async def info(self, request: node.InfoRequest) -> node.InfoResponse:
        response = await (self._prefill if request.as_prefill else self._decode).info(request)
        response.both_roles = True
        return response
