"""Attention in plain PyTorch, for any device. It copies the slots that a run sees, and no others."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from msa_core.attention.interface import DEFAULT_BLOCK_SIZE
from msa_core.attention.metadata import PackedMetadata, PagedMetadata, Run
from msa_core.kernels.oracles import causal_attention, context_slots, read_slots, store_kv

# Runs decode together while padding stays below their own length plus this.
_FREE_PADDING = 256


class _Context(NamedTuple):
    run: Run
    memory_length: int

    @property
    def length(self) -> int:
        return self.memory_length + self.run.token_length


class _DecodeGroup(NamedTuple):
    """Runs of one query and of similar lengths, which attend in one call."""

    tokens: Tensor  # [runs]: their queries' places in the batch
    slots: Tensor  # [runs * longest]
    mask: Tensor | None  # [runs, 1, 1, longest]


class _Plan(NamedTuple):
    """What to read from the cache. Layers with the same memory lengths share one."""

    decodes: list[_DecodeGroup]
    prefills: list[tuple[Run, Tensor]]  # each with its slots


class TorchAttention:
    name = "torch"
    capturable = False

    def __init__(self, block_size: int | None = None) -> None:
        self.block_size = block_size or DEFAULT_BLOCK_SIZE
        self._plans: WeakKeyDictionary[PagedMetadata, dict[tuple[int, ...], _Plan]] = WeakKeyDictionary()
        # cuDNN's attention plans again for each new length, which takes far longer than a step.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def store(self, kv: Tensor, cache: Tensor, slots: Tensor) -> None:
        store_kv(kv, cache, slots)

    def paged(self, q: Tensor, cache: Tensor, layer: int, metadata: PagedMetadata) -> Tensor:
        plan = self._plan(q, cache, layer, metadata)
        if plan.decodes and len(plan.decodes[0].tokens) == len(q):
            return _decode(q, cache, plan.decodes[0])
        out = q.new_zeros(q.shape)
        self._attend(q, cache, plan, out)
        return out

    def packed(self, q: Tensor, kv: Tensor, metadata: PackedMetadata) -> Tensor:
        lengths = list(metadata.lengths)
        parts = list(map(causal_attention, q.split(lengths), kv.split(lengths)))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _attend(self, q: Tensor, cache: Tensor, plan: _Plan, out: Tensor) -> None:
        """Fills in the rows of `out` that the plan covers."""
        for group in plan.decodes:
            out[group.tokens] = _decode(q[group.tokens], cache, group)
        for run, slots in plan.prefills:
            tokens = slice(run.query_start, run.query_end)
            out[tokens] = causal_attention(q[tokens], read_slots(cache, slots, q.dtype))

    def _plan(self, q: Tensor, cache: Tensor, layer: int, metadata: PagedMetadata) -> _Plan:
        plans = self._plans.setdefault(metadata, {})
        memory_lengths = metadata.host_memory_lengths[layer]
        if memory_lengths not in plans:
            contexts = [
                _Context(run, memory_length)
                for run, memory_length in zip(metadata.host_runs, memory_lengths, strict=True)
                if run.token_length
            ]
            plans[memory_lengths] = _make_plan(contexts, metadata.block_tables, cache.shape[1], q.dtype)
        return plans[memory_lengths]


def _make_plan(contexts: Sequence[_Context], tables: Tensor, block_size: int, dtype: torch.dtype) -> _Plan:
    single = [context for context in contexts if context.run.query_length == 1]
    decodes = [_decode_group(group, tables, block_size, dtype) for group in _similar_lengths(single)]
    prefills = [
        (run, context_slots(tables[run.table_row], block_size, memory_length, run.token_start, run.token_length))
        for run, memory_length in contexts
        if run.query_length > 1
    ]
    return _Plan(decodes, prefills)


def _similar_lengths(contexts: Sequence[_Context]) -> Iterator[list[_Context]]:
    """Groups the runs so that a long one doesn't pad many short ones. Each group is in the batch's order."""
    group: list[_Context] = []
    for context in sorted(contexts, key=lambda context: context.length):
        if group and context.length > 2 * group[0].length + _FREE_PADDING:
            yield sorted(group)
            group = []
        group.append(context)
    if group:
        yield sorted(group)


def _decode_group(contexts: Sequence[_Context], tables: Tensor, block_size: int, dtype: torch.dtype) -> _DecodeGroup:
    fields = [(run.query_start, run.table_row, run.token_start, run.token_length, memory) for run, memory in contexts]
    tokens, rows, token_starts, token_lengths, memory_lengths = torch.tensor(fields, device=tables.device).T[..., None]
    lengths = [context.length for context in contexts]
    ends = memory_lengths + token_lengths
    indices = torch.arange(max(lengths), device=tables.device)
    # Padding repeats the last slot: an unused one may hold NaN, which no mask hides.
    seen = indices.minimum(ends - 1)
    places = torch.where(seen < memory_lengths, seen, seen + (token_starts - memory_lengths))
    slots = (places % block_size).add_(tables[rows, places // block_size], alpha=block_size)
    mask = None
    if min(lengths) < max(lengths):
        mask = torch.where(indices < ends, 0, -torch.inf).to(dtype)[:, None, None]
    return _DecodeGroup(tokens.flatten(), slots.flatten(), mask)


def _decode(q: Tensor, cache: Tensor, group: _DecodeGroup) -> Tensor:
    k, v = read_slots(cache, group.slots, q.dtype).unflatten(0, (len(q), -1)).permute(2, 0, 3, 1, 4)
    # The query heads that share a KV head stand in as its query positions.
    grouped = q.unflatten(1, (k.shape[1], -1))
    return scaled_dot_product_attention(grouped, k, v, group.mask).flatten(1, 2)
