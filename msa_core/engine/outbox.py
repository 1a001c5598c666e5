"""Carries what an engine has to say from its thread to the event loop, a step's worth at a time."""

import asyncio
import contextlib
import time

from msa_core.engine.kv_cache_manager import cached_slots
from msa_core.engine.request import Need, Output, Prefilled, Request

_Message = tuple[Request, Output | Need]


class Outbox:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._messages: list[_Message] = []

    def put(self, request: Request, message: Output | Need) -> None:
        self._messages.append((request, message))

    def announce(self, request: Request, layers: int) -> None:
        """Says that its prompt is prefilled, unless that has been said."""
        if not request.announced:
            room = request.max_length - request.prompt.length
            waited = request.queue_seconds or 0.0
            memory_slots = list(request.blocks.memory_lengths)
            self.put(
                request, Prefilled(cached_slots(request, layers), room, waited, request.prompt_scores, memory_slots)
            )
            request.announced = True
            if not request.destination:
                request.answering_since = time.perf_counter()
            request.prompt_logprobs = None
            request.skips_cached = True

    def flush(self) -> None:
        """Never waits for the event loop."""
        if self._messages:
            messages, self._messages = self._messages, []
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody listens.
                self._loop.call_soon_threadsafe(_deliver, messages)


def _deliver(messages: list[_Message]) -> None:
    for request, message in messages:
        if isinstance(message, Need):
            request.needs.put_nowait(message)
        else:
            request.listener(message)
