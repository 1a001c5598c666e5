"""Serves plain objects over gRPC, with standard health checking and reflection."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from msa_core.errors import InvalidArgument, MsaError, Unavailable, describe
from msa_core.rpc.services import ERROR_KEY, MESSAGE_BYTES, python_name

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Or a second server would share the port without a word.
    ("grpc.max_receive_message_length", MESSAGE_BYTES),
]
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

    def __init__(self, host: str, port: int) -> None:
        self._server = grpc.aio.server(options=_OPTIONS)
        self._health = health.aio.HealthServicer()
        self._names: list[str] = []
        listen(host, port).close()  # gRPC's own error wouldn't say why.
        host = f"[{host}]" if ":" in host else host
        self.address = f"{host}:{self._server.add_insecure_port(f'{host}:{port}')}"

    @contextlib.asynccontextmanager
    async def serving(self, services: Mapping[ServiceDescriptor, object]) -> AsyncIterator[None]:
        for descriptor, service in services.items():
            handlers = {m.name: _handler(m, getattr(service, python_name(m))) for m in descriptor.methods}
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


def _handler(method: MethodDescriptor, function: Callable[[Any], Any]) -> Any:
    async def handle(request: Any, context: Context) -> Any:
        try:
            if not method.server_streaming:
                return await function(request)
            # Closing the generator here, not whenever it is collected, frees what it holds at once.
            async with contextlib.aclosing(function(request)) as responses:
                async for response in responses:
                    if not await _write(context, response):
                        break
        except Exception as error:
            await _abort(context, error, method)
        return None

    return _HANDLERS[method.client_streaming, method.server_streaming](
        handle,
        request_deserializer=GetMessageClass(method.input_type).FromString,
        response_serializer=GetMessageClass(method.output_type).SerializeToString,
    )


async def _write(context: Context, response: Any) -> bool:
    """False if the caller has gone."""
    try:
        await context.write(response)
    except grpc.aio.BaseError:
        return False
    return True


async def _abort(context: Context, error: Exception, method: MethodDescriptor) -> None:
    if not isinstance(error, MsaError):
        log.error("%s failed", method.name, exc_info=error)
        error = MsaError(describe(error))
    if method.client_streaming and not method.server_streaming:
        await _let_sender_stop(context)
    await context.abort(error.code, str(error)[:_DETAIL_CHARACTERS], ((ERROR_KEY, type(error).__name__),))


async def _let_sender_stop(context: Context) -> None:
    """A Python client whose write meets the call's end loses the status (grpc/grpc#36066).

    Ours stops sending when these headers come, and another may be nearly done.
    """
    with contextlib.suppress(TimeoutError, grpc.aio.BaseError):
        async with asyncio.timeout(_STOP_SECONDS):
            await context.send_initial_metadata(((ERROR_KEY, "follows"),))
            while await context.read() is not grpc.aio.EOF:
                pass
