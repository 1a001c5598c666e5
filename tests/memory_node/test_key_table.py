import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile

from memory_node.search import tile
from memory_node.search.changes import Removal
from memory_node.search.keys import Keys
from memory_node.search.query import Probe, Query
from memory_node.search.scoring import score_passages
from msa_core.routing import Hit, Reductions, best, combine_layers
from prefill_node.routing.router import fold
from tests.support.tables import METHODS, Table, unfolded_score


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_folded_tiled_scores_equal_the_plain_formula(dtype, rounded, device):
    torch.manual_seed(0)
    passages = [torch.randn(chunks, 4, 128).to(dtype) for chunks in [1500, *torch.randint(1, 30, (80,)).tolist()]]
    table, q = Table(rounded, device, tile_chunks=300).put(passages), torch.randn(7, 3, 4, 128) / 12
    for how, hits in zip(METHODS, table.search(0, [Query(fold(q, how), 1, 100, how) for how in METHODS]), strict=True):
        expected = {n: unfolded_score(q, keys, how) for n, keys in enumerate(passages)}
        assert dict(hits) == pytest.approx(expected, abs=1e-4), how


@pytest.mark.parametrize("width", [1, 33, 576, 5000])
def test_int8_keys_bound_every_score_from_above_and_closely(build, width):
    """With keys of very unequal lengths, channels that dwarf the rest, and queries along a key's rounding error."""
    torch.manual_seed(0)
    stored = torch.randn(1, 203, 1, width) * torch.logspace(-3, 3, 203)[:, None, None]
    stored[0, ::3, 0, 0] *= 300
    stored[0, 1], stored[0, 2] = 0, 1
    keys, owners = Keys.rounded(stored).part(0), torch.arange(203, dtype=torch.int32)
    errors = stored[0, :, 0] - keys.values[:, :width] * keys.scales[:, None]
    rows = torch.cat([errors[100:110], torch.randn(3, width), torch.ones(1, width), torch.randn(1, width) ** 9])
    probes = [Probe(Query(row.view(1, 1, 1, -1), 1, 1, Reductions())) for row in rows]
    excess = torch.stack(score_passages(keys, owners, 203, probes)) - rows.double() @ stored[0, :, 0].double().T
    assert (excess >= 0).all() and (excess <= 2 * rows.norm(dim=1)[:, None] * keys.errors + 1e-30).all()


@pytest.mark.parametrize("outlier", [1, 300])
def test_long_queries_over_many_keys_bound_every_score_and_the_best_closely(build, outlier):
    """Some builds first screen such a batch with coarser queries, which an outlying channel makes coarser still."""
    torch.manual_seed(0)
    chunks, width = 8203, 128
    stored = torch.randn(1, chunks, 1, width) * (0.5 + torch.rand(chunks, 1, 1))
    stored[0, 1], stored[0, 2] = 0, 1
    keys = Keys.rounded(stored).part(0)
    queries = [torch.randn(tokens, width) for tokens in (20, 32, 45)]
    for rows in queries:
        rows[:, 0] *= outlier
    probes = [Probe(Query(rows[:, None, None], 1, 1, Reductions("mean", "max", "max"))) for rows in queries]
    found = score_passages(keys, torch.arange(chunks, dtype=torch.int32), chunks, probes)
    for rows, probe, bounds in zip(queries, probes, found, strict=True):
        exact = (rows.double() @ stored[0, :, 0].double().T).amax(0)
        best = exact.topk(16).indices
        assert (bounds >= exact).all() and ((bounds - exact)[best] <= 1.5 * probe.reach * keys.errors[best]).all()


@pytest.mark.parametrize("spread", [1, 1e-3, 0], ids=["apart", "closer-than-int8-can-tell", "equal"])
def test_int8_keys_give_the_exact_top_k(build, spread):
    torch.manual_seed(0)
    passages = (torch.randn(2, 64) + spread * torch.randn(1500, 2, 2, 64)).unbind()
    table, q = Table(tile_chunks=999).put(passages), torch.randn(9, 1, 2, 64)
    for how in (Reductions(), Reductions("mean", "mean", "mean")):
        products = torch.einsum("thd,pchd->pct", fold(q, how)[:, 0].double(), torch.stack(passages).double())
        scores = (products.amax((1, 2)) if how.chunk == "max" else products.mean((1, 2))).float().tolist()
        assert table.search(0, [Query(fold(q, how), 1, 5, how)]) == [best([map(Hit, range(1500), scores)], 5)]
    assert (table.reads < 100) == (spread == 1)


def test_queries_share_a_pass_and_keep_their_own_versions_and_filters(monkeypatch):
    torch.manual_seed(0)
    table = Table().put(torch.randn(40, 3, 1, 8).unbind()).put(torch.randn(40, 2, 1, 8).unbind(), 40, version=2)
    queries = [
        Query(torch.randn(1 + i, 1, 1, 8), 1 + i % 2, 1 + i, METHODS[i], [None, b"\x0f" * 9, None][i % 3])
        for i in range(len(METHODS))
    ]
    alone, passes = [table.search(0, [query])[0] for query in queries], []
    monkeypatch.setattr(tile, "score_passages", lambda *a: passes.append(len(a[3])) or score_passages(*a))
    assert table.search(0, queries) == alone and passes == [len(queries)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(
    passages=st.lists(st.tuples(st.lists(st.integers(-2, 2), min_size=1, max_size=5), st.booleans()), max_size=30),
    shards=st.integers(1, 4),
    top_k=st.integers(1, 12),
    version=st.integers(0, 70),
    rounded=st.booleans(),
    purged=st.booleans(),
)
def test_top_k_of_any_version_is_the_same_however_it_is_sharded(
    device, passages, shards, top_k, version, rounded, purged
):
    """Small whole scores, so that ties are common. Passage n arrives at version n + 1, and may go at n + 31."""
    tables = [Table(rounded, device, tile_chunks=8) for _ in range(shards)]
    for n, (keys, _) in reversed(list(enumerate(passages))):
        tables[n % shards].put([torch.tensor(keys).float().view(-1, 1, 1)], n, n + 1)
    if removals := [Removal(n, n + 31) for n, (_, removed) in enumerate(passages) if removed]:
        for table in tables:
            table.remove(removals)
            table.purge(version * purged)
    query = Query(torch.ones(1, 1, 1, 1), version, top_k, Reductions())
    visible = [
        Hit(n, max(keys)) for n, (keys, gone) in enumerate(passages) if n < version and not (gone and n + 31 <= version)
    ]
    expected = sorted(visible, key=lambda hit: (-hit.score, hit.number))[:top_k]
    assert best((table.search(0, [query])[0] for table in tables), top_k) == expected


def test_working_memory_does_not_grow_with_the_bank():
    def largest_allocation(chunks):
        torch.manual_seed(0)
        table = Table(tile_chunks=1024).put(torch.randn(chunks, 1, 1, 4).unbind())
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
            table.search(0, [Query(torch.randn(2, 1, 1, 4), 1, 16, Reductions())])
        return max(event.self_cpu_memory_usage for event in recorded.events())

    assert 0 < largest_allocation(32768) == largest_allocation(2048)


def test_a_layer_that_missed_a_passage_counts_as_its_lowest_score():
    layers = [[Hit(1, 9), Hit(2, 5), Hit(3, 1)], [Hit(2, 8), Hit(4, 7), Hit(3, 2)]]
    assert combine_layers(layers, 3) == [Hit(2, 6.5), Hit(1, 5.5), Hit(4, 4)]
