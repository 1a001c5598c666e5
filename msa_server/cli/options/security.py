"""The flags for TLS and keys."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from msa_core.errors import InvalidArgument
from msa_core.rpc.tls import NODE_NAME, Tls, TlsFiles
from msa_server.cli.options.flags import flag
from msa_server.client.connection import connect
from msa_server.services import Api

Insecure = Annotated[bool, flag("Listen beyond loopback though anybody who connects is let in.", "--insecure")]
NodeSecret = Annotated[
    str, flag("What a cluster's nodes want from their callers. Prefer MSA_NODE_SECRET.", show_default=False)
]


@dataclass(frozen=True)
class Credentials:
    """A client's."""

    api_key: Annotated[str, flag("A key from `msa key create`. Prefer MSA_API_KEY.", show_default=False)] = ""
    tls: Annotated[bool, flag("Use TLS, trusting the public authorities.", "--tls")] = False
    tls_ca: Annotated[Path | None, flag("Use TLS, trusting this authority.", metavar="FILE")] = None

    def connect(self, address: str, attempts: int = 3) -> AbstractAsyncContextManager[Api]:
        tls = Tls(TlsFiles(authority=self.tls_ca)) if self.tls or self.tls_ca else None
        return connect(address, self.api_key.strip(), tls, attempts)


@dataclass(frozen=True)
class EdgeTls:
    tls_cert: Annotated[Path | None, flag("Serve TLS with this certificate chain.", metavar="FILE")] = None
    tls_key: Annotated[Path | None, flag("Its private key.", metavar="FILE")] = None

    def open(self) -> Tls | None:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise InvalidArgument("--tls-cert and --tls-key go together")
        return Tls(TlsFiles(self.tls_cert, self.tls_key)) if self.tls_cert else None


@dataclass(frozen=True)
class NodeSecurity:
    node_cert: Annotated[
        Path | None, flag(f"Mutual TLS between nodes: a certificate for the name {NODE_NAME}.", metavar="FILE")
    ] = None
    node_key: Annotated[Path | None, flag("Its private key.", metavar="FILE")] = None
    node_ca: Annotated[
        Path | None, flag("The authority that signs the nodes' certificates, and no others.", metavar="FILE")
    ] = None
    node_secret: NodeSecret = ""

    def open(self) -> Tls | None:
        paths = (self.node_cert, self.node_key, self.node_ca)
        if any(paths) != all(paths):
            raise InvalidArgument("--node-cert, --node-key and --node-ca go together")
        return Tls(TlsFiles(*paths), NODE_NAME) if all(paths) else None
