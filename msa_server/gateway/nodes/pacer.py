"""Lets requests handle their new tokens in turns, so that a busy gateway sends more tokens in each event.

An event costs far more than a token. A gateway that can't send events as fast as its nodes take steps would still
send one for each token: it reads one message of a feed in the time that its requests send an event each, and the
later steps pile up unseen in gRPC's buffers. So after each turn the requests rest for as long as it took. The
feeds are read meanwhile, and their tokens gather in the inboxes.

Events also take a CPU's cores from the model. So several streams rest a little even when the gateway keeps up.
"""

import asyncio
import time

# A turn that was long because the process was held up is no reason for a long rest.
_LONGEST_REST_SECONDS = 0.05
# The least rest grows by so much for each stream but one, as far as 40 events a second, which a reader sees as smooth.
_REST_PER_STREAM_SECONDS = 0.004
_SMOOTH_SECONDS = 0.025


class Pacer:
    def __init__(self) -> None:
        self._waiting: list[asyncio.Future[None]] = []
        # From when a turn is scheduled until the rest after it is over.
        self._is_busy = False

    async def turn(self) -> None:
        """Returns in the next turn, which comes at once unless the requests are resting."""
        loop = asyncio.get_running_loop()
        self._waiting.append(future := loop.create_future())
        if not self._is_busy:
            self._is_busy = True
            loop.call_soon(self._begin_turn)
        await future

    def _begin_turn(self) -> None:
        waiting = [future for future in self._waiting if not future.cancelled()]
        self._waiting.clear()
        for future in waiting:
            future.set_result(None)
        # A lone stream has no one to make way for.
        self._is_busy = len(waiting) > 1
        if self._is_busy:
            # Callbacks run in order, so this one runs when each request has handled its tokens.
            asyncio.get_running_loop().call_soon(self._rest, time.perf_counter(), len(waiting))

    def _rest(self, turn_began: float, streams: int) -> None:
        least = min((streams - 1) * _REST_PER_STREAM_SECONDS, _SMOOTH_SECONDS)
        seconds = min(time.perf_counter() - turn_began, _LONGEST_REST_SECONDS)
        asyncio.get_running_loop().call_later(max(seconds, least), self._begin_turn)
