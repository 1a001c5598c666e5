import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile

from memory_node.key_table import KeyTable, Query
from memory_node.segment import Addition, Removal
from msa_core.routing import Hit, Reductions, best, combine_layers
from prefill_node.router import fold

CPU = torch.device("cpu")
METHODS = [Reductions(*m) for m in itertools.product(("max", "mean"), ("max", "mean", "last"), ("max", "mean"))]
REDUCE = {"max": lambda x: x.amax(0), "mean": lambda x: x.mean(0), "last": lambda x: x[-1]}


def unfolded_score(q, keys, how):
    products = torch.einsum("tghd,chd->ghtc", q, keys.float()).flatten(0, 1)
    return REDUCE[how.chunk](REDUCE[how.query](REDUCE[how.head](products))).item()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("how", METHODS, ids=lambda how: "-".join(vars(how).values()))
def test_folded_tiled_scores_equal_the_plain_formula(how, dtype, device):
    torch.manual_seed(0)
    passages = [torch.randn(chunks, 4, 128).to(dtype) for chunks in [1500, *torch.randint(1, 30, (80,)).tolist()]]
    table, q = KeyTable(torch.device(device), tile_chunks=300), torch.randn(7, 3, 4, 128) / 12
    table.add([Addition(n, 1, len(keys)) for n, keys in enumerate(passages)], torch.cat(passages)[None])
    [hits] = table.search(0, [Query(fold(q, how), 1, 100, how)])
    assert dict(hits) == pytest.approx({n: unfolded_score(q, keys, how) for n, keys in enumerate(passages)}, abs=1e-4)


@given(
    passages=st.lists(st.tuples(st.lists(st.integers(-2, 2), min_size=1, max_size=5), st.booleans()), max_size=30),
    shards=st.integers(1, 4),
    top_k=st.integers(1, 12),
    version=st.integers(0, 70),
)
def test_top_k_of_any_version_is_the_same_however_it_is_sharded(passages, shards, top_k, version):
    """Small whole scores, so that ties are common. Passage n arrives at version n + 1, and may go at n + 31."""
    tables = [KeyTable(CPU, tile_chunks=8) for _ in range(shards)]
    for n, (keys, _) in reversed(list(enumerate(passages))):
        tables[n % shards].add([Addition(n, n + 1, len(keys))], torch.tensor(keys).float().view(1, -1, 1, 1))
    if removals := [Removal(n, n + 31) for n, (_, removed) in enumerate(passages) if removed]:
        for table in tables:
            table.remove(removals)
    query = Query(torch.ones(1, 1, 1, 1), version, top_k, Reductions())
    visible = [
        Hit(n, max(keys)) for n, (keys, gone) in enumerate(passages) if n < version and not (gone and n + 31 <= version)
    ]
    expected = sorted(visible, key=lambda hit: (-hit.score, hit.number))[:top_k]
    assert best((table.search(0, [query])[0] for table in tables), top_k) == expected


def test_working_memory_does_not_grow_with_the_bank():
    def largest_allocation(chunks):
        torch.manual_seed(0)
        table = KeyTable(CPU, tile_chunks=1024)
        table.add([Addition(n, 1, 1) for n in range(chunks)], torch.randn(1, chunks, 1, 4))
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
            table.search(0, [Query(torch.randn(2, 1, 1, 4), 1, 16, Reductions())])
        return max(event.self_cpu_memory_usage for event in recorded.events())

    assert 0 < largest_allocation(65536) == largest_allocation(2048)


def test_a_layer_that_missed_a_passage_counts_as_its_lowest_score():
    layers = [[Hit(1, 9), Hit(2, 5), Hit(3, 1)], [Hit(2, 8), Hit(4, 7), Hit(3, 2)]]
    assert combine_layers(layers, 3) == [Hit(2, 6.5), Hit(1, 5.5), Hit(4, 4)]
