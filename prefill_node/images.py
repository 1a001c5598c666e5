"""Encodes a prompt's images, a tile at a time, so that the engine's steps go on between them."""

import asyncio
from functools import cached_property
from typing import Any

import numpy
import torch
from cachetools import LRUCache
from torch import Tensor

from msa_core.checkpoint.vision import Vision
from msa_core.engine.request import Embedded
from msa_core.errors import InvalidArgument
from msa_core.images import decoded
from msa_core.kv.keys import digest
from msa_core.models.loader import Model
from msa_core.proto import node
from msa_core.runtime.fairness import FairQueue
from msa_core.runtime.worker import Worker

# Each turn of a conversation brings its earlier images again.
_KEPT_BYTES = 128 << 20


class Images:
    def __init__(self, model: Model, worker: Worker) -> None:
        self._model = model
        self._worker = worker
        self._vision = Vision.of(model.checkpoint)
        # A large picture takes some hundred MB while it is read, so callers take turns.
        self._turns = FairQueue(1)
        # By the prompt's salt and the image's digest.
        self._kept: LRUCache[tuple[str, bytes], Tensor] = LRUCache(_KEPT_BYTES, lambda kept: kept.nbytes)

    async def embed(self, prompt: node.Prompt, caller: int) -> Embedded:
        if not self._vision:
            raise InvalidArgument(f"{self._model.checkpoint.name} takes no images")
        parts = [await self._embeddings(image.data, prompt.salt, caller) for image in prompt.images]
        indices = numpy.flatnonzero(numpy.array([*prompt.prefix_ids, *prompt.token_ids]) == self._vision.token_id)
        if len(indices) != sum(map(len, parts)):
            raise InvalidArgument(f"the images take {sum(map(len, parts))} tokens, and the prompt has {len(indices)}")
        return Embedded(indices, await self._worker.run(torch.cat, parts))

    def forget(self) -> None:
        self._kept.clear()

    async def _embeddings(self, data: bytes, salt: str, caller: int) -> Tensor:
        encoder = self._model.vision
        assert encoder
        key = (salt, await asyncio.to_thread(digest, data))
        async with self._turns.turn(caller):
            if key not in self._kept:
                tiles = await asyncio.to_thread(self._tiles, data)
                seen = [await self._worker.run(encoder.see, torch.from_numpy(tile)) for tile in tiles]
                self._kept[key] = await self._worker.run(torch.cat, seen)
            return self._kept[key]

    def _tiles(self, data: bytes) -> numpy.ndarray:
        return numpy.asarray(self._processor([[decoded(data)]])["pixel_values"][0])

    @cached_property
    def _processor(self) -> Any:
        from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

        return Idefics3ImageProcessorPil.from_pretrained(self._model.checkpoint.folder)
