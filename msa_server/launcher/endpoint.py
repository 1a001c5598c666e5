"""A node's ports, which are taken before its model loads."""

import socket
from collections.abc import Callable
from dataclasses import dataclass

from msa_core.rpc.peers import Peers
from msa_core.rpc.server import Server
from msa_server.launcher.shutdown import Shutdown
from msa_server.launcher.site import Site


@dataclass(frozen=True)
class Endpoint:
    site: Site
    server: Server
    # For metrics and probes.
    probes: socket.socket | None
    shutdown: Shutdown
    on_ready: Callable[[str], None]

    def peers(self) -> Peers:
        """Other nodes want the same proof from this one that it wants from them."""
        return Peers(self.site.tls, self.site.secret)
