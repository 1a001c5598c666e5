"""Reaches a gateway over gRPC, and tries again where that is safe."""

import contextlib
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeAlias, TypeVar, cast

from google.protobuf.descriptor import MethodDescriptor
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, stop_after_attempt, wait_exponential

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
_LONGEST_PAUSE_SECONDS = 30.0
_BACKOFF = wait_exponential(multiplier=0.2, max=_LONGEST_PAUSE_SECONDS)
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
    def is_worth_repeating(error: BaseException) -> bool:
        return (
            isinstance(error, retried) and not isinstance(error, Abandoned) and _hint(error) <= _LONGEST_PAUSE_SECONDS
        )

    async def attempt() -> Result:
        return await call()

    retrying = AsyncRetrying(
        retry=retry_if_exception(is_worth_repeating), stop=stop_after_attempt(attempts), wait=_pause, reraise=True
    )
    return await retrying(attempt)


def _retrying(method: MethodDescriptor, call: Callable[[Any], Any], attempts: int) -> Callable[[Any], Any]:
    """A refusal for overload has done nothing, so any call is tried again after it."""
    retried = (Exhausted,) if method.name in _ONCE_ONLY else _RETRIED

    async def single(request: Any) -> Any:
        return await repeating(lambda: call(request), attempts, retried)

    async def streamed(request: Any) -> Stream[Any]:
        """Only as far as its first response: what has been delivered can't be taken back."""

        async def begin() -> tuple[Stream[Any], Any]:
            responses = call(request)
            return responses, await anext(responses, None)

        responses, first = await repeating(begin, attempts, retried)
        async with contextlib.aclosing(responses):
            if first is not None:
                yield first
            async for response in responses:
                yield response

    return streamed if method.server_streaming else single


def _pause(state: RetryCallState) -> float:
    assert state.outcome
    return max(_hint(state.outcome.exception()), _BACKOFF(state)) * random.uniform(1, 1.5)


def _hint(error: BaseException | None) -> float:
    """How long the server asked us to wait."""
    return error.retry_seconds if isinstance(error, Exhausted) else 0.0
