"""Certificates from files that may be replaced while a process runs."""

import contextlib
import logging
import ssl
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import grpc

from msa_core.errors import InvalidArgument

log = logging.getLogger(__name__)

# Nodes are reached by whatever address they have, so their certificates share this name.
NODE_NAME = "msa-node"
_HANDSHAKE_START_SECONDS = 0.25


class _Pems(NamedTuple):
    certificate: bytes | None
    key: bytes | None
    authority: bytes | None


@dataclass(frozen=True)
class TlsFiles:
    certificate: Path | None = None
    key: Path | None = None
    # What the other end's certificate must be signed by. A client without one trusts the public authorities.
    authority: Path | None = None


class Tls:
    def __init__(self, files: TlsFiles, peer_name: str = "") -> None:
        self.options = [("grpc.ssl_target_name_override", peer_name)] if peer_name else []
        self.files = files
        self._refused: _Pems | None = None
        try:
            self._pems = self._read()
            self._check()
        except (OSError, ValueError) as error:
            paths = ", ".join(str(path) for path in vars(files).values() if path)
            raise InvalidArgument(f"can't use the TLS files {paths}: {error}") from None

    def current(self) -> _Pems:
        """What the files hold, unless that is unusable, as halfway through a rotation."""
        pems = None
        try:
            if (pems := self._read()) not in (self._pems, self._refused):
                self._check()
                self._pems = self._pems if self._read() != pems else pems
        except (OSError, ValueError) as error:
            if pems is not None:
                log.warning("keeping the earlier TLS certificate: %s", error)
            self._refused = pems
        return self._pems

    def for_client(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self._pems.authority, self._pems.key, self._pems.certificate)

    def for_server(self) -> grpc.ServerCredentials:
        """Each new connection gets what the files then hold. With an authority, clients need certificates too."""
        served = self._pems

        def configuration() -> grpc.ServerCertificateConfiguration:
            pair = (served.key or b"", served.certificate or b"")
            return grpc.ssl_server_certificate_configuration([pair], served.authority)

        def renewal() -> grpc.ServerCertificateConfiguration | None:
            # Any answer but None makes gRPC free the last configuration, which the connections before this one
            # take up outside its lock. It holds the lock while we wait for them, so no more can follow.
            nonlocal served
            if served == (current := self.current()):
                return None
            served = current
            time.sleep(_HANDSHAKE_START_SECONDS)
            return configuration()

        mutual = bool(self.files.authority)
        return grpc.dynamic_ssl_server_credentials(configuration(), renewal, mutual)  # type: ignore[arg-type]

    def for_https(self) -> ssl.SSLContext:
        """Each new connection gets what the files then hold."""
        pems, latest = self._pems, self._https()

        def choose(connection: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _first: object) -> None:
            nonlocal pems, latest
            with contextlib.suppress(OSError):  # They are changing again.
                if pems != (current := self.current()):
                    pems, latest = current, self._https()
            connection.context = latest

        first = self._https()
        first.sni_callback = choose
        return first

    def _https(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(self.files.certificate or "", self.files.key, password="")
        return context

    def _read(self) -> _Pems:
        return _Pems(*(path.read_bytes() if path else None for path in vars(self.files).values()))

    def _check(self) -> None:
        """gRPC would only fail each handshake, without saying why."""
        context, files = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), self.files
        if files.certificate:
            context.load_cert_chain(files.certificate, files.key, password="")
        if files.authority:
            context.load_verify_locations(files.authority)
