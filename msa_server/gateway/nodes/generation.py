"""One round's generation, which moves to other nodes when those that run it fail.

A move starts afresh from the prompt, the recorded selections and the tokens so far. A sampled token
depends only on the seed and its position, so the stream goes on as it would have.
"""

import contextlib
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from msa_core.errors import MsaError
from msa_core.proto import node
from msa_core.routing import pin_selections
from msa_core.rpc.services import Stream
from msa_core.runtime.watchdog import Watchdog
from msa_core.sampling.params import Stopping
from msa_server.gateway.nodes.attempts import RETRIED, Attempts
from msa_server.gateway.nodes.decode_stream import DecodeStream
from msa_server.gateway.nodes.inbox import TokenBatch
from msa_server.gateway.nodes.member import Member
from msa_server.gateway.nodes.pacer import Pacer

# Picks nodes and has the prompt prefilled. What it holds ends with the stack.
Open: TypeAlias = Callable[
    [node.Start, Attempts, contextlib.AsyncExitStack], Awaitable[tuple[DecodeStream, node.Prefilled]]
]


@dataclass
class Family:
    """What a generation and its forks share."""

    open: Open
    # From the decode node to try first.
    attempts: Callable[[Member | None], Attempts]
    # The fewest tokens to read at once, the first and the last aside.
    stream_tokens: int
    pacer: Pacer
    # Those that haven't been closed.
    members: set["Generation"] = field(default_factory=set)
    moves: int = 0

    async def close(self) -> None:
        async with contextlib.AsyncExitStack() as stack:  # All of them, even if this is cancelled.
            for member in self.members:
                stack.push_async_callback(member.aclose)


class Generation:
    def __init__(self, start: node.Start, family: Family, near: Member | None = None) -> None:
        self.prefilled = node.Prefilled()
        self.family = family
        # The most tokens that may follow the prompt.
        self.room = 0
        # It is kept up to date, for a move to begin with.
        self._start = node.Start()
        self._start.CopyFrom(start)
        self._start.handle = secrets.token_hex(16)
        self._attempts = family.attempts(near)
        self._stack = contextlib.AsyncExitStack()
        self._stream: DecodeStream | None = None
        # Limits each wait for the stream's tokens. It comes and goes with the stream.
        self._watchdog: Watchdog
        self._finished = False
        # The first token after a prefill or a rewind waits for no others.
        self._least_tokens = 1
        family.members.add(self)

    async def prefill(self) -> None:
        """Waits until a decode node has the prompt's KV."""
        _, self.prefilled = await self._begin()
        pin_selections(self._start.prompt, self.prefilled.round)
        self._start.ClearField("prompt_logprobs")

    async def fork(self, token_ids: list[int], settings: node.Start) -> "Generation":
        """Another way on from the same prompt, after these tokens. It shares what blocks it can with this one."""
        own = self._start
        start = node.Start(prompt=own.prompt, token_ids=token_ids, parent=own.handle)
        start.MergeFrom(settings)
        child = Generation(start, self.family, self._stream.member if self._stream else None)
        if len(token_ids) < self.room:
            await child.prefill()
        else:
            child._finished = True
        return child

    async def batches(self, most: int | None = None) -> Stream[TokenBatch]:
        """Each has all that gathered since the one before, or `most`. They end with the token that has a finish reason.

        After a rewind they go on with the new tokens.
        """
        while not self._finished:
            stream = self._stream or (await self._begin())[0]
            try:
                with self._watchdog:
                    await stream.wait(most or self._least_tokens)
            except RETRIED as error:
                await self._lose(error)
                continue
            if most is None:
                await self.family.pacer.turn()
            batch = stream.take_tokens(most)
            self._least_tokens = self.family.stream_tokens
            self._start.token_ids.extend(batch.ids)
            self._start.stopping.max_tokens -= len(batch.ids)
            self._start.urgency.begun = True
            self._finished = batch.is_last
            yield batch

    async def beams(self) -> list[node.Beam]:
        """The outcome of a beam search, the best first. After a move the search begins again."""
        while True:
            stream = self._stream or (await self._begin())[0]
            try:
                async with self._attempts.stage("the next token"):
                    event = await stream.next()
            except RETRIED as error:
                await self._lose(error)
                continue
            if event.HasField("beams"):
                self._finished = True
                return list(event.beams.finished)

    async def rewind(self, keep: int, token_ids: list[int], stopping: Stopping) -> None:
        """Whatever was decoded past the first `keep` tokens is dropped."""
        self._start.token_ids[keep:] = token_ids
        self._least_tokens = 1
        self._start.stopping.CopyFrom(stopping.to_proto())
        self._finished = len(self._start.token_ids) >= self.room
        if self._stream is None:
            return
        command = node.Rewind(keep=keep, token_ids=token_ids, stopping=stopping.to_proto())
        try:
            async with self._attempts.stage("the next token"):
                self._finished = (await self._stream.rewind(command)).full
        except RETRIED as error:
            await self._lose(error)

    async def hold(self, keep: int) -> None:
        """Stops decoding after the first `keep` tokens, and keeps their blocks for forks."""
        await self.rewind(keep - 1, self._start.token_ids[keep - 1 : keep], Stopping(1))

    async def drain(self) -> None:
        """If it has at most one token to come, waits until its blocks are free."""
        if self._stream and (self._finished or self._start.stopping.max_tokens == 1):
            await self._stream.drain()

    async def aclose(self) -> None:
        self.family.members.discard(self)
        self._stream = None
        await self._stack.aclose()

    async def _begin(self) -> tuple[DecodeStream, node.Prefilled]:
        while True:
            start = node.Start()
            start.CopyFrom(self._start)
            try:
                async with self._attempts.stage("waiting for the first token"):
                    self._stream, prefilled = await self.family.open(start, self._attempts, self._stack)
            except RETRIED as error:
                await self._lose(error)
                continue
            self.room = prefilled.room
            self._watchdog = self._attempts.watchdog("the next token", self._stream.fail)
            self._stack.callback(self._watchdog.close)
            return self._stream, prefilled

    async def _lose(self, error: MsaError) -> None:
        self._stream = None
        await self._stack.__aexit__(type(error), error, error.__traceback__)
        await self._attempts.failed(error, self._start.prompt)
        self.family.moves += 1
