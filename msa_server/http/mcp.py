"""/mcp: the agents' tools over streamable HTTP. It keeps no sessions, so any gateway can take any request."""

import asyncio
import contextlib
import importlib

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from msa_core.proto import api
from msa_core.rpc.services import MESSAGE_BYTES
from msa_server.client.link import Link
from msa_server.client.options import fitting
from msa_server.gateway.access import confinement
from msa_server.gateway.access.guard import Guard
from msa_server.gateway.app import Gateway


class McpEndpoint:
    """The URL's `bank` and `user` say whose memory it is."""

    def __init__(self, gateway: Gateway, guard: Guard) -> None:
        self._gateway = gateway
        self._guard = guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await asyncio.to_thread(importlib.import_module, "msa_server.agent_tools")  # The SDK takes a second to import.
        from mcp.server.transport_security import TransportSecuritySettings

        from msa_server.agent_tools import AgentTools

        query = Request(scope).query_params
        with fitting("the URL"):
            template = api.AskRequest(bank=query.get("bank") or self._gateway.default_bank, user=query.get("user"))
        self._guard.identify()
        confinement.narrow(template)
        server = AgentTools(Link(lambda: contextlib.nullcontext(self._guard)), template).server()
        server.streamable_http_app(
            stateless_http=True,
            json_response=True,
            max_request_body_size=MESSAGE_BYTES,
            # The edge has checked the host and the origin.
            transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
        )
        async with server.session_manager.run():
            await server.session_manager.handle_request(scope, receive, send)
