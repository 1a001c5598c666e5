"""Calls a service behind a port as if it were a plain object."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from msa_core import errors
from msa_core.rpc.services import ERROR_KEY, MESSAGE_BYTES, Stream, python_name
from msa_core.tasks import cancel, running

_OPTIONS = [
    ("grpc.max_receive_message_length", MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    # By default a node that was down once would be shunned for up to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]
_BY_NAME = {
    name: kind for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, errors.MsaError)
}
_BY_CODE = {kind.code: kind for kind in reversed(_BY_NAME.values())}


class Remote:
    """Has a method for each RPC of the given services. Failures are raised as MsaError."""

    def __init__(self, address: str, services: Iterable[ServiceDescriptor]) -> None:
        self._address = address
        self._channel = grpc.aio.insecure_channel(address, options=_OPTIONS)
        for service in services:
            for method in service.methods:
                setattr(self, python_name(method), self._bind(method))

    async def close(self) -> None:
        await self._channel.close(None)

    def _bind(self, method: MethodDescriptor) -> Callable[[Any], Any]:
        kinds = ("stream" if s else "unary" for s in (method.client_streaming, method.server_streaming))
        stub = getattr(self._channel, "_".join(kinds))(
            f"/{method.containing_service.full_name}/{method.name}",
            request_serializer=GetMessageClass(method.input_type).SerializeToString,
            response_deserializer=GetMessageClass(method.output_type).FromString,
        )

        async def single(request: Any) -> Any:
            async with self._call(stub, request, method) as call:
                return await call

        async def streamed(request: Any) -> Stream[Any]:
            async with self._call(stub, request, method) as call:
                while (response := await call.read()) is not grpc.aio.EOF:
                    yield response

        return streamed if method.server_streaming else single

    @contextlib.asynccontextmanager
    async def _call(self, stub: Any, request: Any, method: MethodDescriptor) -> AsyncIterator[Any]:
        """A call that ends with the block."""
        call = stub() if method.client_streaming else stub(request)
        send = _send if method.server_streaming else _send_until_refused
        senders = [asyncio.create_task(send(call, request))] if method.client_streaming else []
        try:
            yield call
        except grpc.aio.AioRpcError as error:
            raise self._translate(error) from None
        except asyncio.CancelledError:
            for sender in senders:
                if sender.done() and not sender.cancelled() and (cause := sender.exception()):
                    raise cause from None
            raise
        finally:
            call.cancel()
            await cancel(*senders)

    def _translate(self, error: grpc.aio.AioRpcError) -> errors.MsaError:
        details = error.details() or error.code().name
        if kind := _BY_NAME.get(str((error.trailing_metadata() or grpc.aio.Metadata()).get(ERROR_KEY))):
            return kind(details)
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return errors.Unavailable(f"can't reach {self._address}: {details.rpartition(': ')[2]}")
        return _BY_CODE.get(error.code(), errors.MsaError)(f"{self._address}: {details}")


async def _send(call: Any, requests: AsyncIterator[Any]) -> None:
    """Feeds a call. If `requests` raises, the call is cancelled, so it never looks complete."""
    try:
        async for request in requests:
            await call.write(request)
        await call.done_writing()
    except (grpc.aio.AioRpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
        pass  # The call has ended, and its reader gets the status.
    except Exception:
        call.cancel()
        raise


async def _send_until_refused(call: Any, requests: AsyncIterator[Any]) -> None:
    """A server that has failed the call says so in its headers, and waits for us to stop."""

    async def wanted(headers: "asyncio.Task[Any]") -> AsyncIterator[Any]:
        async for request in requests:
            yield request
            if headers.done() and (headers.result() or {}).get(ERROR_KEY):
                return

    async with running(call.initial_metadata()) as headers:
        await _send(call, wanted(headers))
