"""Where a node runs, as its ranks and its transports need to know."""

from dataclasses import dataclass, field

from msa_core.errors import InvalidArgument
from msa_core.rpc.server import is_loopback
from msa_core.rpc.tls import Tls
from msa_server.launcher.torchrun import World


@dataclass(frozen=True)
class Site:
    # What it listens on, and what it wants of its callers.
    host: str = "127.0.0.1"
    tls: Tls | None = None
    secret: str = field(default="", repr=False)
    # Set if its ranks were started for it. Otherwise it starts them itself, on this host.
    world: World | None = None

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def ranks_secret(self) -> str:
        """What ranks that were started for it know each other by: its secret, or else its TLS key."""
        key = self.tls.current().key if self.tls else None
        return self.secret or (key or b"").hex()

    def require_consent(self, cleartext: bool, insecure: bool) -> None:
        """For ranks on several hosts. NCCL and Gloo know no TLS."""
        if self.tls and not cleartext:
            raise InvalidArgument(
                "ranks on several hosts exchange tensors unencrypted; with TLS, give --cleartext-ranks"
            )
        if not (self.ranks_secret or insecure):
            raise InvalidArgument("ranks on several hosts know each other by --node-secret; give it, or --insecure")
