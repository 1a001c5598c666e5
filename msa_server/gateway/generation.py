"""The gateway's end of a Generate stream."""

import asyncio
from collections.abc import AsyncIterator

from msa_core.errors import Unavailable
from msa_core.proto import api, node
from msa_core.rpc.services import DecodeService
from msa_core.sampling import Stopping


class Generation:
    def __init__(self, decode: DecodeService, start: node.Start) -> None:
        self._commands: asyncio.Queue[node.GenerateRequest | None] = asyncio.Queue()
        self._commands.put_nowait(node.GenerateRequest(start=start))
        self._events = decode.generate(self._send())
        self._finished = False
        self.round = api.Round()
        self.cached_slots = 0

    async def prefill(self) -> None:
        """Waits until the decode node has the prompt's KV."""
        prefilled = (await self._next()).prefilled
        self.round, self.cached_slots = prefilled.round, prefilled.cached_slots

    async def tokens(self) -> AsyncIterator[node.Token]:
        """Up to the one with a finish reason. After a rewind it goes on with the new ones."""
        while not self._finished:
            token = (await self._next()).token
            self._finished = bool(token.finish_reason)
            yield token

    async def rewind(self, keep: int, token_ids: list[int], stopping: Stopping) -> None:
        """Whatever the node has decoded past the first `keep` tokens is dropped."""
        command = node.Rewind(keep=keep, token_ids=token_ids, stopping=stopping.to_proto())
        self._commands.put_nowait(node.GenerateRequest(rewind=command))
        while not (event := await self._next()).HasField("rewound"):
            pass
        self._finished = event.rewound.full

    async def drain(self) -> None:
        """After a finished generation, waits for the call's end, by when its blocks are free."""
        if self._finished:
            self._commands.put_nowait(None)
            await anext(self._events, None)

    async def close(self) -> None:
        """Cancels the call, if it is still going."""
        await self._events.aclose()

    async def _next(self) -> node.GenerateResponse:
        event = await anext(self._events, None)
        if event is None:
            raise Unavailable("the decode node ended the stream before the last token")
        return event

    async def _send(self) -> AsyncIterator[node.GenerateRequest]:
        while (command := await self._commands.get()) is not None:
            yield command
