"""Stage 1: passages in, pooled routing keys and K/V out."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from msa_core.errors import InvalidArgument
from msa_core.models import packed
from msa_core.models.loader import Model
from prefill_node.routing.layer_input import LayerInput
from prefill_node.routing.router import Router


class Encoded(NamedTuple):
    """One passage, on the host."""

    keys: Tensor  # [layers, chunks, heads, head size]
    # Its pooled K/V [layers, chunks, 2, KV heads, head size], or in an adapted bank its terms.
    content: Tensor


def go_on() -> None:
    """The `pause` of work that has nothing to give way to."""


def batch_tokens(model: Model) -> int:
    """Tokens per forward pass: enough to fill the device, and no more, since questions wait for a layer."""
    return 512 if model.decoder.device.type == "cpu" else 16384


def packs(sequences: Sequence[Sequence[int]], budget: int) -> Iterator[slice]:
    """Runs of sequences within the token budget. A longer one goes alone."""
    start, tokens = 0, 0
    for end, sequence in enumerate(sequences):
        if end > start and tokens + len(sequence) > budget:
            yield slice(start, end)
            start, tokens = end, 0
        tokens += len(sequence)
    if sequences:
        yield slice(start, len(sequences))


def layer_inputs(
    model: Model, sequences: Sequence[Sequence[int]], layers: Sequence[int], pause: Callable[[], None] = go_on
) -> Iterator[LayerInput]:
    """Runs packed sequences, each alone from position 0, and yields them at each of `layers`. The last isn't run.

    `pause` is called after each layer, to let more urgent work in.
    """
    lengths = [len(sequence) for sequence in sequences]
    positions = packed.positions_of(lengths)
    hidden = packed.embed(model, [*chain(*sequences)])
    for layer in range(max(layers)):
        before = hidden.clone() if layer in layers else None
        hidden, *kv = packed.run_layer(model, layer, lengths, before is not None, hidden)
        if before is not None:
            yield LayerInput(model, layer, before, positions, kv=kv[0])
        pause()
    yield LayerInput(model, max(layers), hidden, positions)


def chunk_lengths(passages: Sequence[Sequence[int]], size: int) -> list[list[int]]:
    return [[min(size, len(passage) - start) for start in range(0, len(passage), size)] for passage in passages]


def pooling(model: Model, lengths: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """What averages each run of so many rows."""
    counts = torch.tensor(lengths, device=model.decoder.device)
    owners = torch.repeat_interleave(counts)

    def pool(x: Tensor) -> Tensor:
        rows = x.flatten(1).float()
        sums = rows.new_zeros(len(counts), rows.shape[1]).index_add_(0, owners, rows)
        return (sums / counts[:, None]).to(x.dtype).view(-1, *x.shape[1:])

    return pool


def encode(
    model: Model, router: Router, passages: Sequence[Sequence[int]], cosine: bool, pause: Callable[[], None] = go_on
) -> list[Encoded]:
    lengths = chunk_lengths(passages, router.chunk_tokens)
    pool = pooling(model, [*chain(*lengths)])
    keys, kv = [], []
    for tokens in layer_inputs(model, passages, router.layers, pause):
        layer_keys = router.keys(tokens.layer, pool(router.source(tokens))).float()
        keys.append((functional.normalize(layer_keys, dim=-1) if cosine else layer_keys).to(model.decoder.dtype))
        kv.append(pool(tokens.kv))
    stacks = [torch.stack(keys), torch.stack(kv)]
    if not all(stack.isfinite().all() for stack in stacks):
        raise InvalidArgument("its states overflow this precision")
    chunks = list(map(len, lengths))
    return list(map(Encoded, *(stack.cpu().split(chunks, 1) for stack in stacks)))
