"""Runs the encoders and rerankers that banks name, and loads each when it is first needed."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from cachetools import LRUCache
from torch import Tensor
from torch.nn.functional import normalize

from msa_core.checkpoint.encoder_files import EncoderFiles
from msa_core.models.encoders import Batch, CrossEncoder, SentenceEncoder
from msa_core.proto import node
from msa_core.runtime.fairness import FairQueue
from msa_core.runtime.worker import Worker
from prefill_node.encoding.encoder import Encoded

Loaded = TypeVar("Loaded", SentenceEncoder, CrossEncoder)

_MODELS_KEPT = 6
# An encoder's vectors are stored as one head of this layer.
LAYER = 0
# No word has this hash. A tensor can't be empty, so it stands in a passage that has no words.
_NO_TERM = 0


class Encoders:
    def __init__(self, device: torch.device, worker: Worker) -> None:
        self._device = device
        self._worker = worker
        self._tokenizing = FairQueue(1)
        self._computing = FairQueue(1)
        self._models: LRUCache[tuple[type, str, str], asyncio.Task[Any]] = LRUCache(_MODELS_KEPT)

    async def encode(self, bank: node.Bank, passages: Mapping[int, node.Content]) -> dict[int, Encoded | str]:
        """Each passage's keys and terms, or why it has none."""
        keys = await self._keys(bank, [content.text for content in passages.values()])
        results: dict[int, Encoded | str] = {}
        for (number, content), own in zip(passages.items(), keys, strict=True):
            terms = torch.tensor(list(content.terms.hashes) or [_NO_TERM])
            results[number] = "its states overflow this precision" if own is None else Encoded(own, terms)
        return results

    async def query(self, bank: node.Bank, text: str, caller: int) -> Tensor:
        """As the shards take it: [1, 1, 1, width]."""
        encoder = await self._encoder_of(bank)
        async with self._tokenizing.turn(caller):
            batch = await asyncio.to_thread(encoder.question, text)
        async with self._computing.turn(caller):
            return (await self._worker.run(encoder.vectors, batch))[None, None]

    async def rerank(self, request: node.RerankRequest) -> node.RerankResponse:
        """A batch at a time, so that the engine's steps, and other callers' batches, go on between them."""
        reranker = await self._load(CrossEncoder, request.reranker, request.pin)
        logits: dict[int, float] = {}
        async with self._tokenizing.turn(request.caller):
            batches = await asyncio.to_thread(reranker.pairs, request.question, request.passages)
        for batch in batches:
            async with self._computing.turn(request.caller):
                logits |= await self._worker.run(reranker.logits, batch)
        return node.RerankResponse(logits=[logits[index] for index in range(len(logits))], tokens=_tokens_in(batches))

    async def embed(self, request: node.EmbedRequest) -> node.EmbedResponse:
        """A text of several windows gets their mean."""
        encoder = await self._load(SentenceEncoder, request.encoder, request.pin)
        async with self._tokenizing.turn(request.caller):
            batches = await asyncio.to_thread(encoder.texts, request.texts, request.questions)
        windows: list[list[Tensor]] = [[] for _ in request.texts]
        for batch in batches:
            async with self._computing.turn(request.caller):
                vectors = await self._worker.run(encoder.vectors, batch)
            for index, vector in zip(batch.indices, vectors, strict=True):
                windows[index].append(vector)
        means = await self._worker.run(lambda: normalize(torch.stack([torch.stack(own).sum(0) for own in windows])))
        return node.EmbedResponse(values=means.flatten().tolist(), tokens=_tokens_in(batches))

    async def _keys(self, bank: node.Bank, texts: Sequence[str]) -> list[Tensor | None]:
        """[1, windows, 1, width] for each. Without an encoder, a passage has a key that is never scored."""
        if not bank.encoder:
            return [torch.ones(1, 1, 1, 1)] * len(texts)
        encoder = await self._encoder_of(bank)
        windows: list[list[Tensor]] = [[] for _ in texts]
        for batch in await asyncio.to_thread(encoder.texts, texts):
            vectors = await self._worker.run_in_background(encoder.vectors, batch)
            for index, vector in zip(batch.indices, vectors, strict=True):
                windows[index].append(vector)
        return await self._worker.run(lambda: list(map(_joined, windows)))

    async def _encoder_of(self, bank: node.Bank) -> SentenceEncoder:
        return await self._load(SentenceEncoder, bank.encoder, bank.fingerprint.encoders.get(bank.encoder, ""))

    async def _load(self, kind: type[Loaded], name: str, pin: str) -> Loaded:
        """Callers share one attempt, which goes on if they give up. One that failed is made again."""
        key = (kind, name, pin)
        loading = self._models.get(key)
        if loading is None or (loading.done() and loading.exception()):
            loading = self._models[key] = asyncio.create_task(self._open(kind, name, pin))
        loaded: Loaded = await asyncio.shield(loading)
        return loaded

    async def _open(self, kind: type[Loaded], name: str, pin: str) -> Loaded:
        files = await asyncio.to_thread(EncoderFiles.open, name, pin)
        return await self._worker.run(kind, files, self._device)


def _joined(windows: list[Tensor]) -> Tensor | None:
    keys = torch.stack(windows)[None, :, None]
    return keys if keys.isfinite().all() else None


def _tokens_in(batches: Sequence[Batch]) -> int:
    return sum(len(row) for _, rows in batches for row in rows)
