"""Asks another replica when the first has failed, or is taking much longer than usual."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from msa_core.errors import Exhausted, Unavailable
from msa_core.runtime.tasks import cancel

Result = TypeVar("Result")

_LEAST_SECONDS = 0.05
_TIMES_USUAL = 4
TIMEOUT_SECONDS = 30.0


class Hedger:
    def __init__(
        self,
    ) -> None:
        # Reads that went to a second replica while the first was still trying.
        self.hedged = 0
        # A moving average of the calls that won.
        self._usual = 0.0

    async def first(self, addresses: Sequence[str], call: Callable[[str], Coroutine[Any, Any, Result]]) -> Result:
        """Tries them in order, without giving up on the earlier ones."""
        untried, cause = list(addresses), "it has no replica"
        began: dict[asyncio.Task[Result], float] = {}
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                while untried or began:
                    if untried:
                        self.hedged += bool(began)
                        began[asyncio.create_task(call(untried.pop(0)))] = time.monotonic()
                    patience = max(_LEAST_SECONDS, _TIMES_USUAL * self._usual) if untried else None
                    for task in (await asyncio.wait(began, timeout=patience, return_when=asyncio.FIRST_COMPLETED))[0]:
                        seconds = time.monotonic() - began.pop(task)
                        if not isinstance(task.exception(), Unavailable | Exhausted):
                            self._usual += (seconds - self._usual) / 8
                            return task.result()
                        cause = str(task.exception())
        except TimeoutError:
            cause = f"no replica answered in {TIMEOUT_SECONDS:g} s"
        finally:
            await cancel(*began)
        raise Unavailable(cause)
