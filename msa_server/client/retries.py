"""Tries a call again where that is safe, heeding the server's hint of how long to wait."""

import contextlib
import random
from collections.abc import Awaitable, Callable
from typing import TypeAlias, TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, stop_after_attempt, wait_exponential

from msa_core.errors import Abandoned, Exhausted, MsaError, OverQuota, Unavailable
from msa_core.rpc.services import Request, Response, SingleCall, Stream, StreamedCall

Result = TypeVar("Result")
_Kinds: TypeAlias = tuple[type[MsaError], ...]

_RETRIED: _Kinds = (Exhausted, Unavailable)
_LONGEST_PAUSE_SECONDS = 30.0
_BACKOFF = wait_exponential(multiplier=0.2, max=_LONGEST_PAUSE_SECONDS)


class Retries:
    def __init__(self, attempts: int) -> None:
        self._attempts = attempts

    def always(self, call: SingleCall[Request, Response]) -> SingleCall[Request, Response]:
        return lambda request: repeating(lambda: call(request), self._attempts)

    def if_refused(self, call: SingleCall[Request, Response]) -> SingleCall[Request, Response]:
        """For a call that mustn't take effect twice. One refused for overload has certainly done nothing."""
        return lambda request: repeating(lambda: call(request), self._attempts, (Exhausted,))

    def until_begun(self, call: StreamedCall[Request, Response]) -> StreamedCall[Request, Response]:
        """As far as the stream's first response: what has been delivered can't be taken back."""

        async def streamed(request: Request) -> Stream[Response]:
            async def begin() -> tuple[Stream[Response], Response | None]:
                responses = call(request)
                return responses, await anext(responses, None)

            responses, first = await repeating(begin, self._attempts)
            async with contextlib.aclosing(responses):
                if first is not None:
                    yield first
                async for response in responses:
                    yield response

        return streamed


async def repeating(call: Callable[[], Awaitable[Result]], attempts: int, retried: _Kinds = _RETRIED) -> Result:
    def is_worth_repeating(error: BaseException) -> bool:
        is_final = isinstance(error, Abandoned | OverQuota)
        return isinstance(error, retried) and not is_final and _hint(error) <= _LONGEST_PAUSE_SECONDS

    async def attempt() -> Result:
        return await call()

    retrying = AsyncRetrying(
        retry=retry_if_exception(is_worth_repeating), stop=stop_after_attempt(attempts), wait=_pause, reraise=True
    )
    return await retrying(attempt)


def _pause(state: RetryCallState) -> float:
    assert state.outcome
    return max(_hint(state.outcome.exception()), _BACKOFF(state)) * random.uniform(1, 1.5)


def _hint(error: BaseException | None) -> float:
    """How long the server asked us to wait."""
    return error.retry_seconds if isinstance(error, Exhausted) else 0.0
