"""The gateway's end of one Generate stream."""

import asyncio
from collections.abc import AsyncIterator

from msa_core.errors import Unavailable
from msa_core.proto import node
from msa_core.rpc.services import DecodeService
from msa_server.gateway.member import Member


class DecodeStream:
    def __init__(self, member: Member, decode: DecodeService, start: node.Start) -> None:
        self.member = member
        self._commands: asyncio.Queue[node.GenerateRequest | None] = asyncio.Queue()
        self._commands.put_nowait(node.GenerateRequest(start=start))
        self._events = decode.generate(self._send())

    async def next(self) -> node.GenerateResponse:
        async with self.member.waits.waiting():
            event = await anext(self._events, None)
        if event is None:
            raise Unavailable("the decode node ended the stream before the last token")
        return event

    async def rewind(self, command: node.Rewind) -> node.Rewound:
        self._commands.put_nowait(node.GenerateRequest(rewind=command))
        while not (event := await self.next()).HasField("rewound"):
            pass
        return event.rewound

    async def drain(self) -> None:
        """After a finished generation, waits for the call's end, by when its blocks are free."""
        self._commands.put_nowait(None)
        async with self.member.waits.waiting():
            async for _ in self._events:
                pass

    async def close(self) -> None:
        """Cancels the call, if it is still going."""
        await self._events.aclose()

    async def _send(self) -> AsyncIterator[node.GenerateRequest]:
        while (command := await self._commands.get()) is not None:
            yield command
