"""Which rank holds what, and that a handoff between any two meshes moves every slot to its place."""

from collections import Counter
from dataclasses import replace

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from msa_core.checkpoint.config import DecoderConfig
from msa_core.distributed.mesh import Mesh
from msa_core.distributed.partition import Partition
from msa_core.errors import InvalidArgument
from msa_core.handoff.extent import Extent
from msa_core.kv.cache import KVCache, KVLayout, slots_of
from msa_core.settings import NodeSettings
from tests.support import tiny

CONFIG = replace(DecoderConfig.of(tiny.checkpoint()), depth=5, heads=12, kv_heads=6, head_dim=2)
meshes = st.builds(NodeSettings, tp=st.integers(1, 8), pp=st.integers(1, 3), stripe_kv=st.booleans()).map(
    lambda settings: Mesh.of(CONFIG, settings)
)


@given(count=st.integers(1, 50), degree=st.integers(1, 8))
def test_the_ranks_parts_make_the_whole_and_the_first_is_the_largest(count, degree):
    parts = [Partition(rank, degree).of(count) for rank in range(degree)]
    assert [index for part in parts for index in part] == list(range(count))
    assert len(parts[0]) == max(map(len, parts)) <= min(map(len, parts)) + 1


@given(kv_heads=st.integers(1, 8), group=st.integers(1, 7), data=st.data())
def test_at_any_degree_each_query_head_is_on_one_rank_with_its_kv_head(kv_heads, group, data):
    config = replace(CONFIG, heads=kv_heads * group, kv_heads=kv_heads)
    degree = data.draw(st.integers(1, config.heads))
    partitions = [Partition(rank, degree) for rank in range(degree)]
    assert [head for each in partitions for head in each.heads(config)] == list(range(config.heads))
    assert all({head // group for head in each.heads(config)} == set(each.kv_heads(config)) for each in partitions)
    owned = [head for each in partitions if not each.repeats_kv(config) for head in each.kv_heads(config)]
    assert owned == list(range(kv_heads))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"pp": 2}, [2, 3]), ({"pp": 2, "stage_layers": "4, 1"}, [4, 1]), ({"pp": 5}, [1] * 5), ({}, [5])],
)
def test_layers_are_dealt_evenly_or_as_asked(settings, expected):
    assert [len(stage.layers) for stage in Mesh.of(CONFIG, NodeSettings(**settings)).stages] == expected


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tp": 13}, "12 attention heads"),
        ({"pp": 6}, "5 layers"),
        *(({"pp": 2, "stage_layers": text}, "2 number.* sum to the model's 5") for text in ("5", "5,0", "3,3", "6,-1")),
    ],
)
def test_a_mesh_that_the_model_cant_fill_is_refused(settings, cause):
    with pytest.raises(InvalidArgument, match=cause):
        Mesh.of(CONFIG, NodeSettings(**settings))


class Node:
    def __init__(self, mesh, seed, held, tokens):
        layout = KVLayout(CONFIG.depth, CONFIG.kv_heads, CONFIG.head_dim, torch.float32, 2 * mesh.stripes)
        blocks = numpy.random.default_rng(seed).permutation(16).tolist()
        self.extent = Extent(blocks[:4], blocks[4:], held, tokens)
        self.caches = [KVCache(layout, mesh.part_of(rank), 16, torch.device("cpu")) for rank in range(mesh.size)]

    def expected(self, cache, layer, memory_slots):
        """A rank's slots of the prompt, and numbers that name each of their elements."""
        extent, size, held = self.extent, cache.layout.block_size, self.extent.held_tokens[layer]
        memory = slots_of(extent.memory_blocks, size, 0, memory_slots)
        slots = numpy.concatenate([memory, slots_of(extent.token_blocks, size, held, extent.tokens)])
        whole = (torch.arange(len(slots) * 24.0) + 1 + 1000 * layer).view(-1, 2, 6, 2)
        own = cache.part.holds(slots)
        return slots[own], whole[torch.from_numpy(own)][:, :, cache.part.first_head : cache.part.stop_head].contiguous()


@given(
    prefill=meshes,
    decode=meshes,
    memory=st.lists(st.integers(0, 8), min_size=5, max_size=5),
    held=st.lists(st.integers(0, 6), min_size=5, max_size=5),
    tokens=st.integers(7, 24),
)
def test_each_decode_rank_gets_its_own_part_once_from_the_ranks_that_hold_it(prefill, decode, memory, held, tokens):
    source, target, moved = Node(prefill, 0, held, tokens), Node(decode, 1, held, tokens), Counter()
    for cache in source.caches:
        for layer in cache.part.layers:
            cache.fill(layer, *source.expected(cache, layer, memory[layer]))
    for cache in target.caches:
        cache.kv.zero_()
        for rank, part in prefill.sources().items():
            for layer in cache.part.shared_layers(part):
                rows = source.extent.rows(source.caches[rank], cache.part, layer, memory[layer])
                rows.read_into(piece := torch.empty(rows.size, dtype=torch.uint8))
                target.extent.rows(cache, part, layer, memory[layer]).write(piece.numpy().data)
                moved[cache] += len(piece)
        expected = {layer: target.expected(cache, layer, memory[layer]) for layer in cache.part.layers}
        assert all(torch.equal(cache.read(layer, slots), kv) for layer, (slots, kv) in expected.items())
        assert moved[cache] == 4 * cache.kv.count_nonzero() == sum(kv.nbytes for _, kv in expected.values())
