"""Serves plain objects over gRPC, with standard health checking and reflection."""

import asyncio
import contextlib
import hmac
import ipaddress
import socket
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from msa_core.errors import (
    Abandoned,
    DeadlineExceeded,
    Exhausted,
    InvalidArgument,
    MsaError,
    Unauthenticated,
    Unavailable,
    reported,
)
from msa_core.rpc.services import ERROR_KEY, MESSAGE_BYTES, RETRY_KEY, codec_of, python_name
from msa_core.rpc.tls import Tls
from msa_core.runtime.fairness import CALLER
from msa_core.runtime.watchdog import Watchdog
from msa_core.telemetry import tracing

# The secret that the current call came with, if any.
BEARER = ContextVar("bearer", default="")

Context = grpc.aio.ServicerContext[Any, Any]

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
# A caller that takes nothing of a stream for so long is dropped.
STALLED_READER_SECONDS = 300.0
_HANDLERS: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}
# A status message travels in metadata, where gRPC allows 8 KiB after percent-encoding.
_DETAIL_CHARACTERS = 600
_STOP_SECONDS = 2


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
            handlers = {m.name: _handler(m, getattr(service, python_name(m)), self.secret) for m in descriptor.methods}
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
    if not 0 <= port <= 65535:
        raise InvalidArgument(f"a port must be between 0 and 65535, not {port}")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0].lower()
        raise Unavailable(f"can't listen on port {port} of {host}: {cause}") from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def bearer_of(authorization: str) -> str:
    return authorization[7:].strip() if authorization.lower().startswith("bearer ") else ""


def _handler(method: MethodDescriptor, function: Callable[[Any], Any], secret: str) -> Any:
    name = f"{method.containing_service.full_name}/{method.name}"
    public = method.containing_service.file.package == "msa.v1"

    async def serve(request: Any, context: Context) -> Any:
        if secret and not hmac.compare_digest(BEARER.get().encode(), secret.encode()):
            raise Unauthenticated("this node answers only its own cluster, which has the same --node-secret")
        if not method.server_streaming:
            return await function(request)
        # Closing the generator here, not whenever it is collected, frees what it holds at once.
        async with contextlib.aclosing(function(request)) as responses:
            await _write_all(context, responses)
        return None

    async def handle(request: Any, context: Context) -> Any:
        metadata = {key: str(value) for key, value in context.invocation_metadata() or ()}
        BEARER.set(bearer_of(metadata.get("authorization", "")))
        if public:
            CALLER.set(context.peer())
        given = [metadata.get(tracing.HEADER, "")] if public else metadata.get(tracing.NODE_HEADER, "").split(",")
        try:
            with tracing.span(name, tracing.parents_of(given), begins=public):
                identity = ((tracing.REQUEST_ID_HEADER, tracing.request_id()),) * public
                context.set_trailing_metadata(identity)
                with _reporting(method):
                    return await serve(request, context)
        except MsaError as error:
            await _abort(context, error, method, identity)
        return None

    return _HANDLERS[method.client_streaming, method.server_streaming](
        handle,
        request_deserializer=codec_of(method.input_type)[1],
        response_serializer=codec_of(method.output_type)[0],
    )


async def _write_all(context: Context, responses: AsyncIterator[Any]) -> None:
    """Until they end or the caller has gone."""
    stalled = asyncio.timeout(None)
    watchdog = Watchdog(STALLED_READER_SECONDS, lambda: stalled.reschedule(0))
    try:
        async with stalled:
            async for response in responses:
                try:
                    with watchdog:
                        await context.write(response)
                except grpc.aio.BaseError:
                    return
    except TimeoutError:
        if not stalled.expired():
            raise
        raise DeadlineExceeded(f"the caller read nothing for {STALLED_READER_SECONDS:g} s") from None
    finally:
        watchdog.close()


@contextlib.contextmanager
def _reporting(method: MethodDescriptor) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise reported(error, method.name) from None


async def _abort(context: Context, error: MsaError, method: MethodDescriptor, more: Iterable[tuple[str, str]]) -> None:
    if method.client_streaming and not method.server_streaming:
        await _let_sender_stop(context)
    trailers = [(ERROR_KEY, type(error).__name__), *more]
    if isinstance(error, Exhausted | Abandoned):  # To gRPC's own retries, a negative wait means never.
        trailers.append((RETRY_KEY, str(round(1000 * error.retry_seconds) if isinstance(error, Exhausted) else -1)))
    await context.abort(error.code, str(error)[:_DETAIL_CHARACTERS], tuple(trailers))


async def _let_sender_stop(context: Context) -> None:
    """A Python client whose write meets the call's end loses the status (grpc/grpc#36066).

    Ours stops sending when these headers come, and another may be nearly done.
    """
    with contextlib.suppress(TimeoutError, grpc.aio.BaseError):
        async with asyncio.timeout(_STOP_SECONDS):
            await context.send_initial_metadata(((ERROR_KEY, "follows"),))
            while await context.read() is not grpc.aio.EOF:
                pass
