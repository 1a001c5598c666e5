"""How a server ends: SIGTERM drains it, and Ctrl-C or a second SIGTERM stops it at once."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from typing import Any

DRAIN_SECONDS = 25.0


class Shutdown:
    def __init__(self, drain_seconds: float) -> None:
        self.drain_seconds = drain_seconds
        self._serving = False
        self._asked = asyncio.Event()

    async def wait(self) -> None:
        """Until it is time to drain. Before this is called there is nothing to drain."""
        self._serving = True
        await self._asked.wait()

    def serve(self, serving: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async def run() -> None:
            task, loop = asyncio.create_task(serving()), asyncio.get_running_loop()

            def terminate() -> None:
                if not self._serving or self._asked.is_set():
                    task.cancel()
                self._asked.set()

            loop.add_signal_handler(signal.SIGINT, task.cancel)
            loop.add_signal_handler(signal.SIGTERM, terminate)
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()

        asyncio.run(run())
