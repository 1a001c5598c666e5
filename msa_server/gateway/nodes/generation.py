"""One round's generation, which moves to other nodes when those that run it fail.

A move starts afresh from the prompt, the recorded selections and the tokens so far. A sampled token
depends only on the seed and its position, so the stream goes on as it would have.
"""

import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from msa_core.errors import MsaError
from msa_core.proto import node
from msa_core.routing import pin_selections
from msa_core.rpc.services import Stream
from msa_core.runtime.watchdog import Watchdog
from msa_core.sampling.params import Stopping
from msa_server.gateway.nodes import wire
from msa_server.gateway.nodes.attempts import RETRIED, Attempts, Pins
from msa_server.gateway.nodes.decode_stream import DecodeStream, DecodeStreams
from msa_server.gateway.nodes.pacer import Pacer
from msa_server.gateway.nodes.requests import Decoding, Prompt
from msa_server.gateway.nodes.results import Beam, Delays, Prefilled, TokenBatch
from msa_server.gateway.nodes.shards import ShardLocator


class Generations:
    def __init__(self, streams: DecodeStreams, attempts: Callable[[Pins], Attempts], stream_tokens: int) -> None:
        self._streams = streams
        self._attempts = attempts
        self._stream_tokens = stream_tokens
        self._pacer = Pacer()

    @contextlib.asynccontextmanager
    async def start(self, prompt: Prompt, decoding: Decoding, pins: Pins) -> AsyncIterator["Generation"]:
        """A generation whose prompt is prefilled. Leaving the block ends it and its forks on every node.

        The rounds of one request are given the same `pins`.
        """
        start = wire.start_message(await wire.prompt_message(prompt), decoding)
        shards = prompt.memory.shards if prompt.memory else None
        family = Family(self._streams, self._pacer, self._stream_tokens, shards, prompt.colocate)
        try:
            generation = Generation(start, family, self._attempts(pins))
            await generation.prefill()
            yield generation
            for member in list(family.members):
                await member.drain()
        finally:
            await family.close()


@dataclass
class Family:
    """What a generation and its forks share."""

    streams: DecodeStreams
    pacer: Pacer
    # The fewest tokens to read at once, the first and the last aside.
    stream_tokens: int
    shards: ShardLocator | None
    colocate: bool
    # The generations that haven't been closed.
    members: set["Generation"] = field(default_factory=set)
    moves: int = 0
    # Of each stream that they have had.
    delays: list[Delays] = field(default_factory=list)

    async def close(self) -> None:
        # The stack closes every member, even if this task is cancelled.
        async with contextlib.AsyncExitStack() as stack:
            for member in self.members:
                stack.push_async_callback(member.aclose)


class Generation:
    # Set by `prefill`.
    prefilled: Prefilled
    # Limits each wait for the stream's tokens. It comes and goes with the stream.
    _watchdog: Watchdog

    def __init__(self, start: node.Start, family: Family, attempts: Attempts) -> None:
        self.family = family
        # The most tokens that may follow the prompt on the present node.
        self.room = 0
        # Kept up to date with the tokens so far, because a move begins with it.
        self._start = start
        self._start.handle = secrets.token_hex(16)
        self._attempts = attempts
        self._stack = contextlib.AsyncExitStack()
        self._stream: DecodeStream | None = None
        self._finished = False
        # The first token after a prefill or a rewind waits for no others.
        self._awaits_first_token = True
        family.members.add(self)

    async def prefill(self) -> None:
        """Waits until a decode node has the prompt's KV."""
        prefilled = (await self._open()).prefilled
        pin_selections(self._start.prompt, prefilled.round)
        self._start.ClearField("prompt_logprobs")
        self.prefilled = wire.read_prefilled(prefilled)

    async def fork(self, token_ids: list[int], decoding: Decoding) -> "Generation":
        """Another way on from the same prompt, after these tokens. It shares what blocks it can with this one."""
        start = wire.start_message(self._start.prompt, decoding)
        start.token_ids.extend(token_ids)
        start.parent = self._start.handle
        near = self._stream.member if self._stream else None
        child = Generation(start, self.family, self._attempts.for_fork(near))
        if len(token_ids) < self.room:
            await child.prefill()
        else:
            child._finished = True
        return child

    async def batches(self) -> Stream[TokenBatch]:
        """Each has all the tokens that gathered since the one before. After a rewind they go on with the new ones."""
        while not self._finished:
            stream = self._stream or await self._open()
            try:
                with self._watchdog:
                    await stream.wait(1 if self._awaits_first_token else self.family.stream_tokens)
            except RETRIED as error:
                await self._lose(error)
                continue
            if not self._awaits_first_token:
                await self.family.pacer.turn()
            batch = stream.take_tokens()
            self._awaits_first_token = False
            self._start.token_ids.extend(batch.ids)
            self._start.stopping.max_tokens -= len(batch.ids)
            self._start.urgency.begun = True
            self._finished = batch.is_last
            yield batch

    async def beams(self) -> list[Beam]:
        """The outcome of a beam search, the best first. After a move the search begins again."""
        while True:
            stream = self._stream or await self._open()
            try:
                async with self._attempts.stage("the next token"):
                    event = await stream.next()
            except RETRIED as error:
                await self._lose(error)
                continue
            if event.HasField("beams"):
                self._finished = True
                return wire.read_beams(event.beams)

    async def rewind(self, keep: int, token_ids: list[int], stopping: Stopping) -> None:
        """Drops whatever was decoded past the first `keep` tokens, and goes on after `token_ids`."""
        self._start.token_ids[keep:] = token_ids
        self._start.stopping.CopyFrom(stopping.to_proto())
        self._awaits_first_token = True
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

    async def _open(self) -> DecodeStream:
        while True:
            try:
                async with self._attempts.stage("waiting for the first token"):
                    self._stream = await self.family.streams.open(
                        self._start, self.family.colocate, self._attempts, self._stack
                    )
            except RETRIED as error:
                await self._lose(error)
                continue
            self.room = self._stream.prefilled.room
            self.family.delays.append(self._stream.delays)
            self._watchdog = self._attempts.watchdog("the next token", self._stream.fail)
            self._stack.callback(self._watchdog.close)
            return self._stream

    async def _lose(self, error: MsaError) -> None:
        """Ends the failed call, and raises the error unless another attempt is left."""
        self._stream = None
        await self._stack.__aexit__(type(error), error, error.__traceback__)
        self._attempts.failed(error)
        if self.family.shards:
            await self.family.shards.locate_again(self._start.prompt.memory)
        self.family.moves += 1
