"""Serves plain objects over gRPC, with standard health checking and reflection."""

import contextlib
import ipaddress
import socket
from collections.abc import AsyncIterator, Mapping

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from msa_core.errors import InvalidArgument, Unavailable
from msa_core.rpc.handling import handler_of
from msa_core.rpc.services import MESSAGE_BYTES, python_name
from msa_core.rpc.tls import Tls

# Beyond this gRPC itself answers RESOURCE_EXHAUSTED. The services' own limits are lower.
MAX_CALLS = 8192
_OPTIONS = [
    # Calls that Python hasn't taken in yet. By default those past a thousand are cancelled, with no reason given.
    ("grpc.server.max_pending_requests", MAX_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", MAX_CALLS),
    ("grpc.so_reuseport", 0),  # Or a second server would share the port without a word.
    ("grpc.max_receive_message_length", MESSAGE_BYTES),
    # Clients ping, and so do we, so that a frozen caller's calls end and free what they hold.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 40_000),
]


class Server:
    """Takes its port at once, so that a busy one fails before any model loads."""

    def __init__(self, host: str, port: int, tls: Tls | None = None, secret: str = "") -> None:
        """With a `secret`, every call to its services must bear it."""
        self.host = host
        self.tls = tls
        self.secret = secret
        self._server = grpc.aio.server(options=_OPTIONS, maximum_concurrent_rpcs=MAX_CALLS)
        self._health = health.aio.HealthServicer()
        self._names: list[str] = []
        listen(host, port).close()  # gRPC's own error wouldn't say why.
        host = f"[{host}]" if ":" in host else host
        server, wanted = self._server, f"{host}:{port}"
        self.address = (
            f"{host}:{server.add_secure_port(wanted, tls.for_server()) if tls else server.add_insecure_port(wanted)}"
        )

    @contextlib.asynccontextmanager
    async def serving(self, services: Mapping[ServiceDescriptor, object]) -> AsyncIterator[None]:
        for descriptor, service in services.items():
            handlers = {
                m.name: handler_of(m, getattr(service, python_name(m)), self.secret) for m in descriptor.methods
            }
            generic = grpc.method_handlers_generic_handler(descriptor.full_name, handlers)
            self._server.add_generic_rpc_handlers([generic])
            self._names.append(descriptor.full_name)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)
        await self.set_healthy(False)
        await self._server.start()
        try:
            yield
        finally:
            await self._server.stop(grace=None)

    async def drain(self, seconds: float) -> None:
        """Takes no more calls. Those that haven't ended in time end with UNAVAILABLE."""
        await self.set_healthy(False)
        await self._server.stop(seconds)

    async def set_healthy(self, healthy: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for name in ("", *self._names):
            await self._health.set(name, states.SERVING if healthy else states.NOT_SERVING)


def listen(host: str, port: int) -> socket.socket:
    """`::` is every address of both families, or of IPv4 on a machine that has no other."""
    if not 0 <= port <= 65535:
        raise InvalidArgument(f"a port must be between 0 and 65535, not {port}")
    is_dual = host == "::" and socket.has_dualstack_ipv6()
    address = "0.0.0.0" if host == "::" and not is_dual else host
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family, dualstack_ipv6=is_dual)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0].lower()
        raise Unavailable(f"can't listen on port {port} of {host}: {cause}") from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
