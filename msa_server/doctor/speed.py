"""Times encoding, prefill, decoding and routing, through an embedded server whose bank is in a temporary folder."""

import asyncio
import random
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import torch

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.config import DecoderConfig
from msa_core.proto import api
from msa_core.runtime.device import pick_dtype
from msa_core.runtime.tasks import all_of, stream_of
from msa_server.client.embedded import Embedding
from msa_server.client.uploading import put_requests
from msa_server.gateway.text.tokenizer import Tokenizer
from msa_server.launcher.routing_trial import keys_per_second
from msa_server.planning import ENCODER_KEY_WIDTH
from msa_server.prose import prose
from msa_server.services import DEFAULT_BANK, Api
from msa_server.speeds import Speeds, shape_of

REMEDY = "It can serve without this, which only `msa plan` uses"
# Each piece of work is doubled until it takes this long.
_SECONDS = 0.5
_DOCUMENT_WORDS = 80
_PROMPT_TOKENS = 256
_ANSWER_TOKENS = 8
_BATCH_ON_CPU = 8
_BATCH_ON_GPU = 64


def check_speed(checkpoint: Checkpoint, device: torch.device) -> str:
    speeds = asyncio.run(_measure(checkpoint, device))
    return (
        f"tokens a second: {speeds.encode:,.0f} encoded, {speeds.prefill:,.0f} of prompts and {speeds.decode:,.0f} "
        f"of answers. `msa plan` estimates from {speeds.save()}"
    )


async def _measure(checkpoint: Checkpoint, device: torch.device) -> Speeds:
    config = DecoderConfig.of(checkpoint)
    if checkpoint.native:
        key, dtype = (config.kv_heads, config.head_dim), pick_dtype("auto", config.stored_dtype, device)
    else:
        key, dtype = (1, ENCODER_KEY_WIDTH), torch.float32
    scan = keys_per_second(key, dtype, 32 if checkpoint.native else 1, device)
    with tempfile.TemporaryDirectory(prefix="msa-doctor-") as data:
        embedding = Embedding(None, Path(data), str(checkpoint.folder), None, str(device), "auto")
        async with embedding.open(DEFAULT_BANK) as gateway:
            work = _Work(gateway, checkpoint)
            batch = _BATCH_ON_CPU if device.type == "cpu" else _BATCH_ON_GPU
            return Speeds(
                model=checkpoint.name,
                shape=shape_of(checkpoint),
                device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
                encode=await _rate(work.encode),
                prefill=await _rate(work.prefill),
                decode=await _rate(partial(work.decode, batch)),
                decode_batch=batch,
                decode_alone=await _rate(partial(work.decode, 1)),
                search_seconds=0 if checkpoint.native else 1 / await _rate(work.search),
                scan=scan,
            )


async def _rate(work: Callable[[int], Awaitable[int]]) -> float:
    """`work` takes a size, and returns how much it did. The first turn only warms up."""
    await work(1)
    size = 1
    while True:
        began = time.perf_counter()
        done = await work(size)
        if (seconds := time.perf_counter() - began) >= _SECONDS or size == 128:
            return done / seconds
        size *= 2


class _Work:
    """No two texts are alike, so no cache helps."""

    def __init__(self, gateway: Api, checkpoint: Checkpoint) -> None:
        self._gateway = gateway
        self._tokenizer = Tokenizer(checkpoint)
        self._positions = checkpoint.max_positions
        self._chance = random.Random(0)
        self._words = prose().split()

    async def encode(self, size: int) -> int:
        texts = [self._text(_DOCUMENT_WORDS) for _ in range(4 * size)]
        documents = [api.Document(id=f"{self._chance.random()}", text=text) for text in texts]
        await self._gateway.put_documents(stream_of(put_requests("", documents)))
        return sum(len(self._tokenizer.ids(text)) for text in texts)

    async def prefill(self, size: int) -> int:
        tokens = min(_PROMPT_TOKENS, self._positions // 2)
        return sum(usage.prompt_tokens for usage in await all_of(self._generate(tokens, 1) for _ in range(size)))

    async def decode(self, batch: int, size: int) -> int:
        usages = await all_of(self._generate(1, _ANSWER_TOKENS * size) for _ in range(batch))
        return sum(usage.completion_tokens for usage in usages)

    async def search(self, size: int) -> int:
        for _ in range(size):
            await self._gateway.search(api.SearchRequest(question=self._text(10)))
        return size

    async def _generate(self, prompt_tokens: int, tokens: int) -> api.Usage:
        """Sampled, since speculation would guess a greedy answer that repeats itself."""
        request = api.GenerateRequest(
            token_ids=api.TokenIds(ids=self._tokenizer.ids(self._text(prompt_tokens))[:prompt_tokens]),
            sampling=api.Sampling(temperature=1.0),
            stopping=api.Stopping(max_tokens=tokens, ignore_eos=True),
        )
        return [response async for response in self._gateway.generate(request)][-1].completion.usage

    def _text(self, words: int) -> str:
        return " ".join(self._chance.choices(self._words, k=words))
