"""One round's generation, which moves to other nodes when those that run it fail.

A move starts afresh from the prompt, the recorded selections and the tokens so far. A sampled token
depends only on the seed and its position, so the stream goes on as it would have.
"""

import contextlib
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeAlias

from msa_core.errors import MsaError
from msa_core.proto import node
from msa_core.routing import pin_selections
from msa_core.sampling import Stopping
from msa_server.gateway.attempts import RETRIED, Attempts
from msa_server.gateway.decode_stream import DecodeStream

# Picks nodes and has the prompt prefilled. What it holds ends with the stack.
Open: TypeAlias = Callable[[node.Start, contextlib.AsyncExitStack], Awaitable[tuple[DecodeStream, node.Prefilled]]]


class Generation:
    def __init__(self, start: node.Start, open: Open, attempts: Attempts, max_positions: int) -> None:
        self.prefilled = node.Prefilled()
        self.moves = 0
        self._start = node.Start()
        self._start.CopyFrom(start)
        self._open = open
        self._attempts = attempts
        self._room = max_positions + 1 - start.prompt.first_position - len(start.prompt.token_ids)
        self._stack = contextlib.AsyncExitStack()
        self._stream: DecodeStream | None = None
        # After the prompt, and how many of them are part of the present stream's prompt.
        self._tokens: list[int] = []
        self._replayed = 0
        self._finished = False
        self._arrived: deque[node.Token] = deque()
        self._together = start.stream_tokens > 1

    @property
    def has_more(self) -> bool:
        """True if the next token is here, and is to be streamed with the last.

        By default none is, or the events would depend on which steps happened to guess.
        """
        return self._together and bool(self._arrived)

    async def prefill(self) -> None:
        """Waits until a decode node has the prompt's KV."""
        _, self.prefilled = await self._begin()
        pin_selections(self._start.prompt, self.prefilled.round)

    async def tokens(self) -> AsyncIterator[node.Token]:
        """Up to the one with a finish reason. After a rewind it goes on with the new ones."""
        while not self._finished:
            if not self._arrived:
                stream = self._stream or (await self._begin())[0]
                try:
                    async with self._attempts.stage("the next token"):
                        message = await stream.next()
                except RETRIED as error:
                    await self._lose(error)
                    continue
                self._arrived.extend((*message.earlier, message.token))
            token = self._arrived.popleft()
            self._tokens.append(token.id)
            self._start.stopping.max_tokens -= 1
            self._start.urgency.begun = True
            self._finished = bool(token.finish_reason)
            yield token

    async def rewind(self, keep: int, token_ids: list[int], stopping: Stopping) -> None:
        """Whatever was decoded past the first `keep` tokens is dropped."""
        self._tokens[keep:] = token_ids
        self._arrived.clear()
        self._start.stopping.CopyFrom(stopping.to_proto())
        self._finished = len(self._tokens) >= self._room
        if self._stream is None or keep < self._replayed:
            await self.close()
            return
        command = node.Rewind(keep=keep - self._replayed, token_ids=token_ids, stopping=stopping.to_proto())
        try:
            async with self._attempts.stage("the next token"):
                self._finished = (await self._stream.rewind(command)).full
        except RETRIED as error:
            await self._lose(error)

    async def drain(self) -> None:
        if self._finished and self._stream:
            with contextlib.suppress(*RETRIED):  # Every token is here.
                await self._stream.drain()

    async def close(self) -> None:
        self._stream = None
        self._arrived.clear()
        await self._stack.aclose()

    async def _begin(self) -> tuple[DecodeStream, node.Prefilled]:
        while True:
            start = node.Start()
            start.CopyFrom(self._start)
            start.prompt.token_ids.extend(self._tokens)
            try:
                async with self._attempts.stage("waiting for the first token"):
                    self._stream, prefilled = await self._open(start, self._stack)
            except RETRIED as error:
                await self._lose(error)
                continue
            self._replayed = len(self._tokens)
            return self._stream, prefilled

    async def _lose(self, error: MsaError) -> None:
        self._stream = None
        await self._stack.__aexit__(type(error), error, error.__traceback__)
        await self._attempts.failed(error, self._start.prompt)
        self.moves += 1
