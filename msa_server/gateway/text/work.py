"""Runs work on long texts off the event loop, a few at a time, with the callers taking turns."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from msa_core.runtime.fairness import CALLER, FairQueue
from msa_core.runtime.tasks import to_the_end

Result = TypeVar("Result")

# Each may take tens of megabytes, and all share the interpreter's lock with the event loop.
_THREADS = 2
# So little is tokenised in about the time that it takes to hand it to a thread and back.
_SHORT_CHARACTERS = 2048


class TextWork:
    def __init__(self) -> None:
        self._turns = FairQueue(_THREADS)

    async def run(self, job: Callable[[], Result], characters: int | None = None) -> Result:
        """`characters` is the size of its text, where that may be short."""
        if characters is not None and characters < _SHORT_CHARACTERS:
            return job()
        async with self._turns.turn(CALLER.get()):
            return await to_the_end(asyncio.to_thread(job))
