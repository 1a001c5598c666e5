"""One call on a server: its caller, its headers, its responses and its error."""

import asyncio
import contextlib
import hmac
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor

from msa_core.errors import (
    Abandoned,
    DeadlineExceeded,
    Exhausted,
    MsaError,
    OverQuota,
    Unauthenticated,
    Unavailable,
    reported,
)
from msa_core.rpc import deadlines, details
from msa_core.rpc.services import ERROR_KEY, RETRY_KEY, codec_of
from msa_core.runtime.fairness import CALLER
from msa_core.runtime.watchdog import Watchdog
from msa_core.telemetry import tracing

# The secret that the current call came with, if any.
BEARER = ContextVar("bearer", default="")
# A caller that takes nothing of a stream for so long is dropped.
STALLED_READER_SECONDS = 300.0

Context = grpc.aio.ServicerContext[Any, Any]

_HANDLERS: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}
# A status message travels in metadata, where gRPC allows 8 KiB. It is percent-encoded, and the details repeat it.
_MESSAGE_CHARACTERS = 600
_MESSAGE_BYTES = 1000
_STOP_SECONDS = 2
# Headers end gRPC's own retries, so they wait this long for a refusal, which then comes without them.
_HEADERS_SECONDS = 0.25


def bearer_of(authorization: str) -> str:
    return authorization[7:].strip() if authorization.lower().startswith("bearer ") else ""


def handler_of(method: MethodDescriptor, function: Callable[[Any], Any], secret: str) -> Any:
    """With a `secret`, every call must bear it."""
    name = f"{method.containing_service.full_name}/{method.name}"
    public = method.containing_service.file.package == "msa.v1"

    async def handle(request: Any, context: Context) -> Any:
        metadata = {key: str(value) for key, value in context.invocation_metadata() or ()}
        BEARER.set(bearer_of(metadata.get("authorization", "")))
        if public:
            CALLER.set(context.peer())
            tracing.keep_request_id(metadata.get(tracing.REQUEST_ID_HEADER, ""))
            deadlines.received(context.time_remaining())
        given = [metadata.get(tracing.HEADER, "")] if public else metadata.get(tracing.NODE_HEADER, "").split(",")
        try:
            with tracing.span(name, tracing.parents_of(given), begins=public):
                call = _Call(method, context, tracing.request_id() if public else "")
                return await call.serve(function, request, secret)
        except MsaError as error:
            await call.abort(error)
        return None

    return _HANDLERS[method.client_streaming, method.server_streaming](
        handle,
        request_deserializer=codec_of(method.input_type)[1],
        response_serializer=codec_of(method.output_type)[0],
    )


class _Call:
    def __init__(self, method: MethodDescriptor, context: Context, request_id: str) -> None:
        """Only a public call has a `request_id`."""
        self._method = method
        self._context = context
        self._request_id = request_id
        self._identity = ((tracing.REQUEST_ID_HEADER, request_id),) if request_id else ()
        self._headers: asyncio.Task[None] | None = None

    async def serve(self, function: Callable[[Any], Any], request: Any, secret: str) -> Any:
        self._context.set_trailing_metadata(self._identity)
        # An upload's headers may yet have to stop its sender.
        is_timed = self._identity and not self._method.client_streaming
        timer = asyncio.get_running_loop().call_later(_HEADERS_SECONDS, self._begin_headers) if is_timed else None
        try:
            if secret and not hmac.compare_digest(BEARER.get().encode(), secret.encode()):
                raise Unauthenticated("this node answers only its own cluster, which has the same --node-secret")
            if not self._method.server_streaming:
                response = await function(request)
                await self._identify()
                return response
            # Closing the generator here, not whenever it is collected, frees what it holds at once.
            async with contextlib.aclosing(function(request)) as responses:
                await self._write_all(responses)
            await self._identify()
            return None
        except Exception as error:
            raise reported(error, self._method.name) from None
        finally:
            if timer:
                timer.cancel()

    async def abort(self, error: MsaError) -> None:
        is_final = isinstance(error, Abandoned | OverQuota)
        if self._method.client_streaming and not self._method.server_streaming:
            await self._let_sender_stop()
        elif self._headers or is_final or not isinstance(error, Exhausted | Unavailable):
            await self._identify()

        message = str(error)[:_MESSAGE_CHARACTERS].encode(errors="replace")[:_MESSAGE_BYTES].decode(errors="ignore")
        trailers: list[tuple[str, str | bytes]] = [(ERROR_KEY, type(error).__name__), *self._identity]
        if self._request_id:
            trailers.append((details.KEY, details.status_of(error, message, self._request_id)))
        if is_final:
            trailers.append((RETRY_KEY, "-1"))  # To gRPC's own retries, a negative wait means never.
        elif isinstance(error, Exhausted):
            trailers.append((RETRY_KEY, str(round(1000 * error.retry_seconds))))
        await self._context.abort(error.code, message, tuple(trailers))

    async def _write_all(self, responses: AsyncIterator[Any]) -> None:
        """Until they end or the caller has gone."""
        stalled = asyncio.timeout(None)
        watchdog = Watchdog(STALLED_READER_SECONDS, lambda: stalled.reschedule(0))
        try:
            async with stalled:
                async for response in responses:
                    try:
                        await self._identify()
                        with watchdog:
                            await self._context.write(response)
                    except grpc.aio.BaseError:
                        return
        except TimeoutError:
            if not stalled.expired():
                raise
            raise DeadlineExceeded(f"the caller read nothing for {STALLED_READER_SECONDS:g} s") from None
        finally:
            watchdog.close()

    async def _identify(self) -> None:
        """Sends a public call's headers, unless they have gone."""
        if self._identity:
            await self._begin_headers()

    def _begin_headers(self, *more: tuple[str, str]) -> asyncio.Task[None]:
        async def send() -> None:
            with contextlib.suppress(grpc.aio.BaseError):  # The caller has gone.
                await self._context.send_initial_metadata((*self._identity, *more))

        self._headers = self._headers or asyncio.create_task(send())
        return self._headers

    async def _let_sender_stop(self) -> None:
        """A Python client whose write meets the call's end loses the status (grpc/grpc#36066).

        Ours stops sending when these headers come, and another may be nearly done.
        """
        with contextlib.suppress(TimeoutError, grpc.aio.BaseError):
            async with asyncio.timeout(_STOP_SECONDS):
                await self._begin_headers((ERROR_KEY, "follows"))
                while await self._context.read() is not grpc.aio.EOF:
                    pass
