"""Reaches a gateway over gRPC, and tries again where that is safe."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import count
from typing import Any, TypeAlias, TypeVar, cast

from google.protobuf.descriptor import MethodDescriptor

from msa_core.errors import Abandoned, Exhausted, MsaError, Unavailable
from msa_core.proto import api
from msa_core.rpc.remote import Remote
from msa_core.rpc.services import Stream, python_name
from msa_core.rpc.tls import Tls
from msa_server.services import Api

Result = TypeVar("Result")
_Kinds: TypeAlias = tuple[type[MsaError], ...]

_RETRIED: _Kinds = (Exhausted, Unavailable)
# A gateway that answers no ping for so long is gone. On a slow link, a ping waits behind an upload.
SILENCE_SECONDS = 20
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 30.0
# These may have taken effect though the answer was lost, and a second try would then fail or do it twice.
_ONCE_ONLY = frozenset(("DeleteDocuments", "DeleteBank", "ReindexBank", "AddShard", "CreateKey", "DeleteKey"))


@contextlib.asynccontextmanager
async def connect(address: str, key: str = "", tls: Tls | None = None, attempts: int = 3) -> AsyncIterator[Api]:
    services = api.DESCRIPTOR.services_by_name.values()
    remote = Remote(address, services, tls, key, SILENCE_SECONDS)
    # A stream of requests can't be read again, so its caller decides.
    for method in (method for service in services for method in service.methods if not method.client_streaming):
        setattr(remote, python_name(method), _retrying(method, getattr(remote, python_name(method)), attempts))
    try:
        yield cast(Api, remote)
    finally:
        await remote.close()


async def repeating(call: Callable[[], Awaitable[Result]], attempts: int, retried: _Kinds = _RETRIED) -> Result:
    attempt = 0
    while True:
        try:
            return await call()
        except retried as error:
            await _pause(error, attempt := attempt + 1, attempts)


def _retrying(method: MethodDescriptor, call: Callable[[Any], Any], attempts: int) -> Callable[[Any], Any]:
    """A refusal for overload has done nothing, so any call is tried again after it."""
    retried = (Exhausted,) if method.name in _ONCE_ONLY else _RETRIED

    async def single(request: Any) -> Any:
        return await repeating(lambda: call(request), attempts, retried)

    async def streamed(request: Any) -> Stream[Any]:
        for attempt in count(1):
            begun = False
            try:
                async with contextlib.aclosing(call(request)) as responses:
                    async for response in responses:
                        begun = True
                        yield response
                return
            except retried as error:
                # What has been delivered can't be taken back.
                await _pause(error, attempts if begun else attempt, attempts)

    return streamed if method.server_streaming else single


async def _pause(error: MsaError, attempt: int, attempts: int) -> None:
    """Raises the error if there is to be no further attempt."""
    seconds = max(getattr(error, "retry_seconds", 0.0), _FIRST_PAUSE_SECONDS * 2 ** (attempt - 1))
    if attempt >= attempts or seconds > _LONGEST_PAUSE_SECONDS or isinstance(error, Abandoned):
        raise error
    await asyncio.sleep(seconds * random.uniform(1, 1.5))
