"""The search among keys on a GPU: its results, its waits, and its ways without Triton or without memory."""

import logging

import pytest
import torch

from memory_node.search.changes import Removal
from memory_node.search.gpu import operators
from memory_node.search.gpu.budget import Budget
from memory_node.search.query import Probe, Query
from msa_core.errors import Exhausted
from msa_core.kernels import ops
from msa_core.routing import Reductions
from prefill_node.routing.router import fold
from tests import stand_in
from tests.support.tables import METHODS, Table

pytestmark = pytest.mark.gpu

FOLDED = [how for how in METHODS if how.head == "mean"]


def bank(passages=1600, dtype=torch.bfloat16):
    """Of four chunks on average, with one passage in ten a copy of the first."""
    torch.manual_seed(0)
    keys = [torch.randn(1 + number % 7, 2, 32).to(dtype) for number in range(passages)]
    return [keys[0] if number % 10 == 0 else own for number, own in enumerate(keys)]


def filled(table, passages):
    """Half come at version 1 and half at 2, and every third goes at 3."""
    half = len(passages) // 2
    table.put(passages[:half]).put(passages[half:], half, version=2)
    table.remove([Removal(number, 3) for number in range(0, len(passages), 3)])
    return table


def queries(methods=FOLDED, count=32):
    torch.manual_seed(1)
    filters = [None, b"\x5a" * 151, None, b"\xff" * 300, b"\x03", b"", None]
    found = []
    for i in range(count):
        how = methods[i % len(methods)]
        found.append(Query(fold(torch.randn(1 + 3 * i, 2, 2, 32), how), 1 + i % 3, 16, how, filters[i % 7]))
    return found


def on_cpu(passages, asked):
    return filled(Table(), passages).search(0, asked)


@pytest.mark.parametrize("triton", [True, False], ids=["triton", "pytorch"])
@pytest.mark.parametrize("rounded", [False, True], ids=["full", "int8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_gpu_finds_exactly_what_a_cpu_does(dtype, rounded, triton, monkeypatch):
    if not triton:
        monkeypatch.setattr(ops, "has_triton", lambda device: False)
    passages, asked = bank(600, dtype), queries(METHODS, 14)
    table = filled(Table(rounded, "cuda", tile_chunks=500), passages)
    assert table.search(0, asked) == on_cpu(passages, asked)
    latest = [query for query in asked if query.version == 3]
    size = table.device_bytes
    table.purge(3)
    assert table.search(0, latest) == on_cpu(passages, latest)
    assert 0 < table.device_bytes < 0.75 * size


@pytest.mark.parametrize("scale", [1e-30, 1, 1e12])
@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, torch.int8, "rounded on the device"])
def test_a_bound_covers_the_worst_rounding_of_the_query(kind, scale):
    """Each of the query's numbers that meets the key is rounded down by almost half a step."""
    dtype = torch.bfloat16 if kind == torch.bfloat16 else torch.float16
    # Of length 1, so that the scan rounds these very numbers.
    query = torch.full((32,), 0.25 * (1 + 0.49 * torch.finfo(dtype).eps))
    query[15:] = 0
    query[31] = (1 - query.square().sum()).sqrt()
    key = (torch.arange(32) < 15).to(dtype).view(1, 1, -1)
    budget = Budget(may_round=True)
    table = Table(kind == torch.int8, "cuda", budget=budget).put([key, 0 * key])
    if kind == "rounded on the device":
        budget.round_keys()
    probe = Probe(Query(scale * query.view(1, 1, 1, -1), 1, 1, Reductions()))
    bound = table._gpu.begin_scan(0, [probe], depth=1).wait()[probe].cutoff
    score = scale * query[:15].sum().item()
    assert score <= bound and (scale < 1 or bound <= 1.01 * score)


def test_keys_rounded_on_the_device_give_the_exact_top_k_among_close_rivals():
    torch.manual_seed(0)
    passages = (torch.randn(2, 25) + 1e-3 * torch.randn(900, 2, 2, 25)).unbind()
    asked = [Query(torch.randn(3, 1, 2, 25), 1, 5, how) for how in FOLDED]
    budget = Budget(may_round=True)
    table = Table(False, "cuda", tile_chunks=700, budget=budget).put(passages)
    size = table.device_bytes
    budget.round_keys()
    assert table.search(0, asked) == Table().put(passages).search(0, asked)
    assert table.device_bytes < size / 3


@pytest.mark.stand_in
@pytest.mark.parametrize("rounded", [False, True], ids=["full", "int8"])
def test_32_queries_over_100_tiles_cost_one_upload_one_wait_and_few_launches(rounded):
    passages, asked = bank(1800), queries()
    table = filled(Table(rounded, "cuda", tile_chunks=64), passages)
    assert len(table._gpu._tiles) >= 100
    with stand_in.counting() as after_a_write:
        table.search(0, asked)
    with stand_in.counting() as counts:
        found = table.search(0, asked)
    assert found == on_cpu(passages, asked)
    assert (after_a_write.waits, after_a_write.uploads) == (1, 2), str(after_a_write)
    assert (counts.waits, counts.uploads) == (1, 1) and counts.launches <= 6, str(counts)
    assert bool(table.reads) == rounded


@pytest.mark.stand_in
@pytest.mark.parametrize("triton", [True, False], ids=["triton", "pytorch"])
def test_queries_that_pytorch_scans_cost_one_wait_too(triton, monkeypatch):
    monkeypatch.setattr(ops, "has_triton", lambda device: triton)
    table = filled(Table(False, "cuda", tile_chunks=500), bank(400))
    with stand_in.counting() as counts:
        table.search(0, queries(METHODS, 12))
    assert counts.waits == 1, str(counts)


def test_the_kernels_are_warmed_up_once_for_each_type_of_key(monkeypatch):
    launched, bound_chunks = [], operators.bound_chunks
    monkeypatch.setattr(operators, "bound_chunks", lambda *a: launched.append(a[0][0].dtype) or bound_chunks(*a))
    budget = Budget(may_round=True)
    table = filled(Table(False, "cuda", budget=budget), bank(40))
    assert launched == [torch.bfloat16]
    budget.round_keys()
    table.put(bank(5), 40, version=4)
    assert launched == [torch.bfloat16, torch.int8]


@pytest.mark.parametrize("kernel", ["bound_chunks", "bound_passages", "rescore"])
def test_a_kernel_that_cannot_compile_gives_way_to_pytorch_and_the_log_says_why(kernel, monkeypatch, caplog):
    def refuse(*_):
        raise RuntimeError("ptxas is missing")

    monkeypatch.setattr(operators, kernel, refuse)
    passages, asked = bank(100), queries(count=4)
    table = filled(Table(False, "cuda"), passages)
    assert "ptxas is missing" in caplog.text
    assert table.search(0, asked) == on_cpu(passages, asked)
    assert len(caplog.records) == 1


@pytest.mark.stand_in
def test_a_fatal_error_is_not_taken_for_tritons_failure(caplog):
    table = filled(Table(False, "cuda"), bank(20))
    table.search(0, queries(count=1))
    stand_in.inject_fatal_error()
    with pytest.raises(torch.AcceleratorError):
        table.search(0, queries(count=1))
    assert not caplog.records


@pytest.mark.parametrize(("kilobytes", "may_round"), [(0, True), (300, False), (300, True), (750, True)])
def test_keys_are_held_to_the_budget_and_the_rest_are_scored_on_the_host(kilobytes, may_round, caplog):
    caplog.set_level(logging.INFO)
    passages, asked, budget = bank(400), queries(METHODS, 12), Budget(kilobytes << 10, may_round=may_round)
    table = filled(Table(False, "cuda", tile_chunks=128, budget=budget), passages)
    assert table.search(0, asked) == on_cpu(passages, asked)
    assert budget.free >= 0 and bool(table.device_bytes) == bool(kilobytes)
    overflowed = table.device_bytes < table.nbytes
    assert overflowed == (kilobytes < 750) == ("stay on the host" in caplog.text)
    assert budget.rounded == may_round == ("in int8" in caplog.text)
    table.release()
    assert budget.used == 0


@pytest.mark.stand_in
def test_a_scan_without_memory_moves_one_tile_and_is_then_refused():
    passages, asked = bank(400), queries()
    table = filled(Table(False, "cuda", tile_chunks=128), passages)
    size = table.device_bytes
    stand_in.set_memory_limit(0)
    with pytest.raises(Exhausted, match="out of memory"):
        table.search(0, asked)
    assert size - 128 * 128 <= table.device_bytes < size
    stand_in.reset()
    assert table.search(0, asked) == on_cpu(passages, asked)


@pytest.mark.stand_in
@pytest.mark.parametrize("may_round", [False, True])
def test_no_passage_is_lost_wherever_memory_runs_out(may_round):
    passages = bank(120)
    asked = [Query(torch.randn(2, 1, 2, 32), 3, 200, Reductions())]
    expected, held = on_cpu(passages, asked), set()
    for limit in range(0, 160 << 10, 5 << 10):
        budget = Budget(may_round=may_round)
        stand_in.set_memory_limit(torch.cuda.memory_allocated() + limit)
        table = filled(Table(False, "cuda", tile_chunks=96, budget=budget), passages)
        table.purge(3)
        stand_in.reset()
        assert table.search(0, asked) == expected, limit
        held.add(table.device_bytes / table.nbytes)
        table.release()
        assert budget.used == 0
    assert {0, 1} < held
