"""One request's generation settings and its accounts, over all its rounds."""

import contextlib
import time
from collections.abc import AsyncIterator, Iterator

from msa_core.errors import InvalidArgument
from msa_core.proto import api, node
from msa_core.sampling import Sampling, Stopping
from msa_server import limits
from msa_server.gateway.context import Context
from msa_server.gateway.generation import Generation

_DEFAULT_MAX_TOKENS = 512


class Run:
    def __init__(self, context: Context, sampling: api.Sampling, stopping: api.Stopping) -> None:
        self.usage = api.Usage()
        self.stops = list(stopping.stop)
        self.stop_token_ids = frozenset(stopping.stop_token_ids).union(
            () if stopping.ignore_eos else context.eos_token_ids
        )
        self._context = context
        self._sampling = Sampling.from_proto(sampling)
        self._max_tokens = stopping.max_tokens if stopping.HasField("max_tokens") else _DEFAULT_MAX_TOKENS
        self._timings = api.Timings()
        self._began = time.perf_counter()

        limits.require_between("max_tokens", self._max_tokens, 1, limits.TOKENS)
        limits.require_between("the number of stop strings", len(self.stops), 0, limits.STOP_STRINGS)
        for stop in self.stops:
            limits.require_short("a stop string", stop, limits.NAME_CHARACTERS)
            if not stop:
                raise InvalidArgument("a stop string is empty")

    @property
    def tokens_left(self) -> int:
        return self._max_tokens - self.usage.completion_tokens

    def stopping(self, *also: int) -> Stopping:
        return Stopping(self.tokens_left, self.stop_token_ids.union(also))

    def keeps(self, token: node.Token) -> bool:
        """Counts a generated token, unless it is the one that ends the text and is no part of it."""
        if token.id in self.stop_token_ids:
            return False
        self.usage.completion_tokens += 1
        return True

    @contextlib.asynccontextmanager
    async def generate(self, prompt: node.Prompt, *also_stop: int, append_tokens: int = 0) -> AsyncIterator[Generation]:
        self._context.checkpoint.require_positions(prompt.first_position + len(prompt.token_ids))
        start = node.Start(
            prompt=prompt,
            sampling=self._sampling.to_proto(),
            stopping=self.stopping(*also_stop).to_proto(),
            append_tokens=append_tokens,
        )
        async with contextlib.AsyncExitStack() as stack:
            with self.prefilling():
                generation = await stack.enter_async_context(self._context.nodes.generate(start))
            self.usage.prompt_tokens += len(prompt.prefix_ids) + len(prompt.token_ids)
            self._timings.first_token_seconds = self._timings.first_token_seconds or time.perf_counter() - self._began
            yield generation

    @contextlib.contextmanager
    def prefilling(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._timings.prefill_seconds += time.perf_counter() - began

    def timings(self) -> api.Timings:
        self._timings.total_seconds = time.perf_counter() - self._began
        self._timings.decode_seconds = self._timings.total_seconds - self._timings.prefill_seconds
        return self._timings
