"""What a memory node keeps on its GPU, within its budget and when the device runs out."""

import pytest
import torch

from memory_node.storage.placement import Placement
from msa_core.errors import Unavailable
from msa_core.proto import node
from msa_core.runtime.tasks import stream_of
from msa_core.settings import NodeSettings
from msa_core.transport.tensors import pack, unpack
from tests import stand_in
from tests.support.memory import BANK, opened

SEGMENTS, PASSAGES, CHUNKS = 8, 16, 4
ALL = SEGMENTS * PASSAGES
# Keys take 2.3 MB of a device as stored and 0.7 MB in int8, and pooled K/V 4.2 MB.
_generator = torch.Generator().manual_seed(0)
KEYS = torch.randn(ALL, 2, CHUNKS, 2, 256, generator=_generator)
KV = torch.randn(ALL, 2, CHUNKS, 2, 2, 256, generator=_generator)
QUERY = torch.randn(3, 1, 2, 256, generator=_generator)
RANKING = torch.einsum("thd,pchd->pct", QUERY[:, 0], KEYS[:, 1]).amax((1, 2)).argsort(descending=True).tolist()


def on_gpu(folder, megabytes=64, **settings):
    fraction = megabytes * 1e6 / torch.cuda.get_device_properties(0).total_memory
    return opened(folder, device="cuda", memory_fraction=fraction, **settings)


async def append(memory, segment):
    numbers = range(segment * PASSAGES, (segment + 1) * PASSAGES)
    additions = [{"number": number, "version": segment + 1} for number in numbers]
    stretch = node.Stretch(after=segment, through=segment + 1, additions=additions)
    head = node.AppendRequest(bank=BANK, stretch=stretch, layers=[4, 5])
    response = await memory.append(stream_of(pack(head, [t[number] for number in numbers for t in (KEYS, KV)])))
    assert response.position == segment + 1


async def fill(memory):
    for segment in range(SEGMENTS):
        await append(memory, segment)


async def ranking(memory):
    head = node.ScoreRequest(bank=BANK, layer=5, queries=[node.Query(version=SEGMENTS, top_k=ALL)])
    response = await memory.score(stream_of(pack(head, [QUERY])))
    return [hit.number for hit in response.selections[0].hits]


async def assert_fetches_all(memory):
    wanted = [node.Wanted(number=number, version=SEGMENTS) for number in range(ALL)]
    head, tensors = await unpack(memory.fetch(node.FetchRequest(bank=BANK, layer=5, passages=wanted)))
    assert sorted(head.numbers) == list(range(ALL))
    assert torch.equal(torch.stack(tensors), KV[list(head.numbers), 1])


async def assert_whole(memory):
    assert await ranking(memory) == RANKING
    await assert_fetches_all(memory)


def on_device(memory):
    """The share of the keys, their bytes for each number, and the share of the pooled K/V."""
    shard = memory.replicas[BANK.uuid].shard
    pooled = sum(part.pooled.host.nbytes for part in shard.parts if part.pooled.on_device is not None)
    return shard._keys.device_bytes / shard._keys.nbytes, shard._keys.nbytes / KEYS.numel(), pooled / KV.nbytes


def test_pooled_kv_fill_the_budget_and_give_way_to_keys():
    placement, kv = Placement(NodeSettings(), torch.device("cpu"), budget=1000), torch.zeros(100)
    placed = [placement.place(kv) for _ in range(3)]
    assert [pooled.on_device is not None for pooled in placed] == [True, True, False]
    assert placement.budget.make_room(500) == 500
    assert [pooled.on_device is not None for pooled in placed] == [True, False, False]
    placement.release(set(placed))
    assert [placement.place(kv).on_device is not None for _ in range(3)] == [True, True, False]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("megabytes", "settings", "expected", "warning"),
    [
        (8, {}, (1, 4, 1), None),
        (8, {"kv_placement": "host"}, (1, 4, 0), None),
        (8, {"kv_placement": "device", "key_dtype": "int8"}, (1, 1, 1), None),
        (4.5, {}, (1, 4, 0.5), None),
        (4.5, {"kv_placement": "device"}, (1, 4, 0.5), "despite --kv-placement"),
        (0.9, {}, (1, 1, 0), None),
        (0.37, {}, (0.5, 1, 0), "stay on the host"),
        (1.16, {"key_dtype": "full"}, (0.8, 2.5, 0), "stay on the host"),
    ],
)
async def test_a_shard_is_whole_within_any_budget_and_after_a_restart(
    megabytes, settings, expected, warning, tmp_path, caplog
):
    for prepare in (fill, lambda memory: memory.load()):
        caplog.clear()
        async with on_gpu(tmp_path, megabytes, **settings) as memory:
            before = torch.cuda.memory_allocated()
            await prepare(memory)
            assert on_device(memory) == expected
            assert [warning in record.message for record in caplog.records] == [True] * bool(warning)
            await assert_whole(memory)
            assert torch.cuda.memory_allocated() - before <= megabytes * 1e6


@pytest.mark.gpu
async def test_compacting_and_dropping_a_bank_keep_the_account(tmp_path):
    async with on_gpu(tmp_path) as memory:
        await fill(memory)
        budget, shard = memory._placement.budget, memory.replicas[BANK.uuid].shard
        used = budget.used
        assert (await memory.compact(node.CompactRequest(bank=BANK))).segments == 1
        assert budget.used == used
        await assert_whole(memory)
        await memory.drop(node.DropRequest(uuids=[BANK.uuid]))
        assert budget.used == 0
        with pytest.raises(Unavailable, match="unloaded"):
            shard.fetch(5, [(0, 1)])


@pytest.mark.stand_in
@pytest.mark.parametrize("mode", ["auto", "device", "host"])
@pytest.mark.parametrize("megabytes", [0, 0.6, 3])
async def test_a_device_that_runs_out_within_the_budget_fails_no_write_and_no_start(mode, megabytes, tmp_path):
    for prepare in (fill, lambda memory: memory.load()):
        async with on_gpu(tmp_path, kv_placement=mode) as memory:
            stand_in.set_memory_limit(torch.cuda.memory_allocated() + int(megabytes * 1e6))
            await prepare(memory)
            await memory.compact(node.CompactRequest(bank=BANK))
            await assert_whole(memory)
            stand_in.reset()


@pytest.mark.stand_in
async def test_a_scan_without_memory_evicts_pooled_kv_before_any_key(tmp_path):
    async with on_gpu(tmp_path) as memory:
        await fill(memory)
        stand_in.set_memory_limit(torch.cuda.memory_allocated())
        assert await ranking(memory) == RANKING
        assert on_device(memory) == (1, 4, 7 / 8)


@pytest.mark.stand_in
async def test_a_fetch_comes_down_in_one_copy_or_else_from_disk(tmp_path):
    async with on_gpu(tmp_path) as memory:
        await fill(memory)
        with stand_in.counting() as counts:
            await assert_fetches_all(memory)
        assert (counts.downloads, counts.waits) == (1, 1), str(counts)
        stand_in.inject_out_of_memory()
        await assert_fetches_all(memory)
