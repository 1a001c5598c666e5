"""A connection to a server, whose calls are plain async functions."""

import asyncio
import contextlib
import time
import urllib.request
from collections.abc import AsyncIterator, Iterable
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message

from msa_core import errors
from msa_core.rpc import deadlines
from msa_core.rpc.server import is_loopback
from msa_core.rpc.services import ERROR_KEY, MESSAGE_BYTES, RETRY_KEY, SingleCall, Stream, StreamedCall, codec_of
from msa_core.rpc.tls import Tls
from msa_core.runtime.tasks import cancel, running
from msa_core.telemetry import tracing

Sent = TypeVar("Sent", bound=Message)
Received = TypeVar("Received", bound=Message)

_OPTIONS = [
    ("grpc.max_receive_message_length", MESSAGE_BYTES),
    # By default a name that has moved is followed only after 30 s.
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # By default a node that was down once would be shunned for up to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.http2.max_pings_without_data", 0),
    # So that nobody keeps dialling a node that has left for good.
    ("grpc.client_idle_timeout_ms", 60_000),
]
# A frozen node's calls fail about this soon. gRPC answers pings outside Python, so a busy one's don't.
_NODE_SILENCE_SECONDS = 4
_ROTATION_SECONDS = 1.0
# So that the caller's own timer, which has the better message, comes first.
_DEADLINE_MARGIN_SECONDS = 0.02
_LONGEST_DEADLINE_SECONDS = 1e8
_BY_NAME = {
    name: kind for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, errors.MsaError)
}


class Channel:
    """It knows an RPC by its request's type, which no two share. Failures are raised as MsaError."""

    def __init__(
        self,
        address: str,
        services: Iterable[ServiceDescriptor],
        tls: Tls | None = None,
        key: str = "",
        silence_seconds: int = _NODE_SILENCE_SECONDS,
        public: bool = False,
    ) -> None:
        """A `public` one, to a gateway, heeds the environment's proxy and tells the server its calls' deadlines."""
        if not (key.isascii() and key.isprintable()):
            raise errors.InvalidArgument("an API key has only printable ASCII characters")
        self._address = address
        self._tls = tls
        self._public = public
        proxy = _proxy_for(address) if public else None
        # The last, in spite of its name, is how long a connection may take.
        waits = ("grpc.keepalive_timeout_ms", "grpc.http2.ping_timeout_ms", "grpc.min_reconnect_backoff_ms")
        self._options = [
            *_OPTIONS,
            ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0),
            ("grpc.keepalive_time_ms", silence_seconds * 250),
            *((name, silence_seconds * 1000) for name in waits),
        ]
        self._metadata = (("authorization", f"Bearer {key}"),) if key else ()
        self._retiring: set[asyncio.Task[None]] = set()
        self._methods = {method.input_type.full_name: method for service in services for method in service.methods}
        self._calls = 0
        self._last_used = time.monotonic()
        self._connect()

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._calls else time.monotonic() - self._last_used

    def unary(self, request: type[Sent], response: type[Received]) -> SingleCall[Sent, Received]:
        return partial(self._single, self._method(request, response))

    def client_streaming(
        self, request: type[Sent], response: type[Received]
    ) -> SingleCall[AsyncIterator[Sent], Received]:
        return partial(self._single, self._method(request, response))

    def server_streaming(self, request: type[Sent], response: type[Received]) -> StreamedCall[Sent, Received]:
        return partial(self._streamed, self._method(request, response))

    def unparsed(self, request: type[Sent], response: type[Message]) -> StreamedCall[Sent, bytes]:
        """A stream of responses that `codec_of` leaves as bytes."""
        return partial(self._streamed, self._method(request, response))

    def bidirectional(
        self, request: type[Sent], response: type[Received]
    ) -> StreamedCall[AsyncIterator[Sent], Received]:
        return partial(self._streamed, self._method(request, response))

    async def close(self) -> None:
        await cancel(*self._retiring)
        await self._channel.close(None)

    def _connect(self) -> None:
        self._stubs: dict[str, Any] = {}
        self._checked, self._pems = time.monotonic(), self._tls and self._tls.current()
        if self._tls:
            self._channel = grpc.aio.secure_channel(
                self._address, self._tls.for_client(), [*self._options, *self._tls.options]
            )
        else:
            self._channel = grpc.aio.insecure_channel(self._address, self._options)

    def _stub(self, method: MethodDescriptor) -> Any:
        """A channel keeps its certificates, so a rotation takes a new one. The old one's calls run to their end."""
        if self._tls and time.monotonic() - self._checked > _ROTATION_SECONDS:
            self._checked = time.monotonic()
            if self._tls.current() != self._pems:
                self._retiring.add(task := asyncio.create_task(self._channel.close(grace=24 * 3600)))
                task.add_done_callback(self._retiring.discard)
                self._connect()
        if method.full_name not in self._stubs:
            kinds = ("stream" if s else "unary" for s in (method.client_streaming, method.server_streaming))
            self._stubs[method.full_name] = getattr(self._channel, "_".join(kinds))(
                f"/{method.containing_service.full_name}/{method.name}",
                response_deserializer=codec_of(method.output_type)[1],
            )
        return self._stubs[method.full_name]

    def _method(self, request: type[Message], response: type[Message]) -> MethodDescriptor:
        method = self._methods[request.DESCRIPTOR.full_name]
        assert method.output_type.full_name == response.DESCRIPTOR.full_name
        return method

    async def _single(self, method: MethodDescriptor, request: object) -> Any:
        async with self._call(request, method) as call:
            return await call

    async def _streamed(self, method: MethodDescriptor, request: object) -> Stream[Any]:
        async with self._call(request, method) as call:
            while (response := await call.read()) is not grpc.aio.EOF:
                yield response

    @contextlib.asynccontextmanager
    async def _call(self, request: Any, method: MethodDescriptor) -> AsyncIterator[Any]:
        """A call that ends with the block."""
        # A probe may be started by a request, and is no part of it.
        parents = () if method.name == "Info" else tracing.PARENTS.get()
        metadata = (*self._metadata, (tracing.NODE_HEADER, ",".join(parents))) if parents else self._metadata
        first = [] if method.client_streaming else [_serialized(request)]
        left = deadlines.seconds_left() if self._public else None
        timeout = None if left is None else min(left + _DEADLINE_MARGIN_SECONDS, _LONGEST_DEADLINE_SECONDS)
        call = self._stub(method)(*first, metadata=metadata, timeout=timeout)
        send = _send if method.server_streaming else _send_until_refused
        failures: list[Exception] = []
        senders = [asyncio.create_task(send(call, request, failures))] if method.client_streaming else []
        self._calls += 1
        try:
            yield call
        except grpc.aio.AioRpcError as error:
            raise self._translate(error) from None
        except asyncio.CancelledError:
            if failures:
                raise failures[0] from None
            raise
        finally:
            self._calls -= 1
            self._last_used = time.monotonic()
            call.cancel()
            await cancel(*senders)

    def _translate(self, error: grpc.aio.AioRpcError) -> errors.MsaError:
        details = error.details() or error.code().name
        metadata = error.trailing_metadata() or grpc.aio.Metadata()
        if kind := _BY_NAME.get(str(metadata.get(ERROR_KEY))):
            translated = kind(details)
            if isinstance(translated, errors.Exhausted) and (hint := str(metadata.get(RETRY_KEY))).isdecimal():
                translated.retry_seconds = int(hint) / 1000
            return translated
        # A write that meets a dying connection is reported as INTERNAL.
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL):
            return errors.Unavailable(f"can't reach {self._address}: {details.rpartition(': ')[2]}")
        if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
            return errors.InvalidArgument(f"a message is too large for {self._address}, or from it: {details}")
        return errors.error_for(error.code().value[0])(f"{self._address}: {details}")


def _proxy_for(address: str) -> str | None:
    """By `https_proxy` and `no_proxy`, in either case. This machine's own addresses never have one."""
    host = address.rpartition(":")[0].strip("[]")
    proxy = urllib.request.getproxies_environment().get("https")
    if not proxy or is_loopback(host) or urllib.request.proxy_bypass(address):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _serialized(request: Message) -> bytes:
    """gRPC's own refusal of a large message has the status of an overload, which callers would wait out."""
    data = request.SerializeToString()
    if len(data) > MESSAGE_BYTES:
        raise errors.InvalidArgument(
            f"the message is too large: it has {len(data)} bytes, and the limit is {MESSAGE_BYTES} (64 MiB)"
        )
    return data


async def _send(call: Any, requests: AsyncIterator[Any], failures: list[Exception]) -> None:
    """Feeds a call. If `requests` raises, that is noted and the call is cancelled, so it never looks complete."""
    try:
        async for request in requests:
            await call.write(_serialized(request))
        await call.done_writing()
    except (grpc.aio.AioRpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
        pass  # The call has ended, and its reader gets the status.
    except Exception as error:
        failures.append(error)
        call.cancel()


async def _send_until_refused(call: Any, requests: AsyncIterator[Any], failures: list[Exception]) -> None:
    """A server that has failed the call says so in its headers, and waits for us to stop."""

    async def wanted(headers: "asyncio.Task[Any]") -> AsyncIterator[Any]:
        async for request in requests:
            yield request
            if headers.done() and (headers.result() or {}).get(ERROR_KEY):
                return

    async with running(call.initial_metadata()) as headers:
        await _send(call, wanted(headers), failures)
