"""Stage 2's arithmetic: slices of packed prompts, run through some layers at a time."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from msa_core.kv.keys import PAGE_TOKENS
from msa_core.layers.lora import Mixture, mixture_of
from msa_core.models.layer import Projection
from msa_core.models.loader import Model
from prefill_node.prefix_cache import Page
from prefill_node.prompt import Prompt


class Lane:
    """One prompt's states. Its rows are the prefix and then its tokens."""

    def __init__(self, model: Model, prompt: Prompt, on_layer: Callable[[int, Tensor], None]) -> None:
        """`on_layer` gets each finished layer's slots: the prefix, the memory, the tokens."""
        decoder, self.prefix = model.decoder, len(prompt.prefix_ids)
        self.token_ids = [*prompt.prefix_ids, *prompt.token_ids]
        self.positions = [*range(self.prefix), *(prompt.first_position + i for i in range(len(prompt.token_ids)))]
        self.adapter = prompt.adapter
        self.on_layer = on_layer
        shape = (decoder.config.depth, len(self), *decoder.config.slot_shape)
        self.kv = torch.empty(shape, dtype=decoder.dtype, device=decoder.device)
        # After the lower layers, and in the end after the last.
        self.hidden = self.kv.new_empty((len(self), decoder.config.hidden_size))
        # Pooled K/V by layer. The caller fills it before that layer finishes.
        self.memory: dict[int, list[Tensor]] = {}

    def __len__(self) -> int:
        return len(self.token_ids)

    def load(self, pages: Sequence[Page], layers: range) -> None:
        for index, page in enumerate(pages):
            for view, tensor in zip(self._page(index, layers), page, strict=True):
                view.copy_(tensor)

    def pages(self, first: int, layers: range) -> list[Page]:
        indices = range(first, len(self) // PAGE_TOKENS)
        return [[v.clone(memory_format=torch.contiguous_format) for v in self._page(i, layers)] for i in indices]

    def contexts(self, layer: int, start: int, end: int) -> list[tuple[int, list[Tensor]]]:
        """The rows from `start` to `end` as runs: how many queries, and the slots that they are the last of."""
        kv, memory, prefix = self.kv[layer], self.memory.get(layer), self.prefix
        if not memory or end <= prefix:
            return [(end - start, [kv[:end]])]
        routed = (end - max(start, prefix), [kv[:prefix], *memory, kv[prefix:end]])
        return [(prefix - start, [kv[:prefix]]), routed] if start < prefix else [routed]  # The prefix sees no memory.

    def _page(self, index: int, layers: range) -> list[Tensor]:
        rows = slice(index * PAGE_TOKENS, (index + 1) * PAGE_TOKENS)
        return [self.kv[layers.start : layers.stop, rows], *([self.hidden[rows]] if layers.stop < len(self.kv) else [])]


class Piece(NamedTuple):
    lane: Lane
    start: int
    end: int


def cut(lanes: Sequence[Lane], starts: Sequence[int], budget: int) -> Iterator[list[Piece]]:
    """The lanes' rows from `starts` on, in groups of at most `budget`."""
    pieces: list[Piece] = []
    room = budget
    for lane, start in zip(lanes, starts, strict=True):
        while start < len(lane):
            pieces.append(Piece(lane, start, min(len(lane), start + room)))
            room, start = room - (pieces[-1].end - start), pieces[-1].end
            if not room:
                yield pieces
                pieces, room = [], budget
    if pieces:
        yield pieces


class Slice:
    """Rows that go through the layers together. A lane's earlier rows must have been through a layer first."""

    def __init__(self, model: Model, pieces: list[Piece], layer: int) -> None:
        self.pieces = pieces
        self._model = model
        self._layer = layer
        self._starts = [0, *accumulate(end - start for _, start, end in pieces)]
        self._mixture: Mixture = None
        self._hidden: Tensor | None = None
        self._projection: Projection | None = None

    def run_to(self, layer: int) -> Tensor:
        """Finishes the layers before `layer`, and returns the hidden states."""
        if self._hidden is None:
            self._hidden, self._rotation = self._model.decoder.embed(
                [token for lane, start, end in self.pieces for token in lane.token_ids[start:end]],
                [position for lane, start, end in self.pieces for position in lane.positions[start:end]],
            )
            runs = ((lane.adapter, end - start) for lane, start, end in self.pieces)
            self._mixture = mixture_of(runs, self._hidden.device)
            if self._layer:
                self._hidden = torch.cat([lane.hidden[start:end] for lane, start, end in self.pieces])
        while self._layer < layer:
            self._hidden = self._finish_layer(self._hidden, self._project(self._hidden))
            self._layer, self._projection = self._layer + 1, None
        return self._hidden

    def hand_over(self, layer: int) -> None:
        """Runs to `layer`, and leaves the hidden states with the lanes."""
        for (lane, start, end), hidden in zip(self.pieces, self._split(self.run_to(layer)), strict=True):
            lane.hidden[start:end] = hidden

    def project_at(self, layer: int) -> dict[Lane, Projection]:
        """Runs to the middle of `layer`, where it can be routed. Gives each lane's part."""
        parts = zip(*map(self._split, self._project(self.run_to(layer))), strict=True)
        return {piece.lane: Projection(*part) for piece, part in zip(self.pieces, parts, strict=True)}

    def _split(self, rows: Tensor) -> list[Tensor]:
        return [rows[start:end] for start, end in zip(self._starts, self._starts[1:], strict=False)]

    def _project(self, hidden: Tensor) -> Projection:
        if self._projection is None:
            self._projection = self._model.decoder.layers[self._layer].project(hidden, self._rotation, self._mixture)
        return self._projection

    def _finish_layer(self, hidden: Tensor, projection: Projection) -> Tensor:
        layer, runs, last_runs = self._layer, [], {}
        for (lane, start, end), kv in zip(self.pieces, self._split(projection.kv), strict=True):
            lane.kv[layer, start:end] = kv
            runs += lane.contexts(layer, start, end)
            if end == len(lane):
                last_runs[lane] = len(runs) - 1
        parts = [*chain.from_iterable(slots for _, slots in runs)]
        kv, key_lengths = torch.cat(parts) if len(parts) > 1 else parts[0], [sum(map(len, slots)) for _, slots in runs]
        by_run = kv.split(key_lengths)
        for lane, run in last_runs.items():
            lane.on_layer(layer, by_run[run])
        attended = self._model.attention.packed(projection.q, kv, [queries for queries, _ in runs], key_lengths)
        return self._model.decoder.layers[layer].finish(hidden, attended, self._mixture)
