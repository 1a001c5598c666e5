import asyncio
import threading

import pytest
import torch

from memory_node.service import MemoryNode
from memory_node.storage import segment as segment_module
from memory_node.storage import sidecar, stored
from msa_core.errors import InvalidArgument, Mismatch, Unavailable
from msa_core.proto import node
from msa_core.runtime.tasks import stream_of
from msa_core.settings import NodeSettings
from msa_core.transport.interface import TransportOptions
from msa_core.transport.tensors import pack, unpack
from tests.support.cluster import eventually
from tests.support.memory import BANK, opened
from tests.support.segments import DAMAGES, segments


async def append(memory, number, removals=(), bank=BANK, width=4):
    """Passage n is change n + 1, with two chunks full of n."""
    stretch = node.Stretch(after=number, through=number + 1, removals=removals)
    stretch.additions.add(number=number, version=number + 1)
    head = node.AppendRequest(bank=bank, stretch=stretch, layers=[5])
    tensors = [torch.full((1, 2, 1, width), float(number)), torch.full((1, 2, 2, 1, 4), float(number))]
    return (await memory.append(stream_of(pack(head, tensors)))).position


async def numbers(memory, version):
    head = node.ScoreRequest(bank=BANK, layer=5, queries=[node.Query(version=version, top_k=9)])
    response = await memory.score(stream_of(pack(head, [torch.ones(1, 1, 1, 4)])))
    return [hit.number for hit in response.selections[0].hits]


async def fetch(memory, number, version):
    request = node.FetchRequest(bank=BANK, layer=5, passages=[node.Wanted(number=number, version=version)])
    return [tensor.tolist() for tensor in (await unpack(memory.fetch(request)))[1]]


async def test_a_repeated_or_early_append_changes_nothing(tmp_path):
    async with opened(tmp_path) as memory:
        assert [await append(memory, number) for number in (0, 0, 5, 1, 0)] == [1, 1, 1, 2, 2]
        assert await numbers(memory, 2) == [1, 0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("placement", ["auto", "device", "host"])
async def test_every_version_stays_readable_across_a_restart(placement, device, tmp_path):
    async with opened(tmp_path, kv_placement=placement, device=device) as memory:
        for number in range(3):
            await append(memory, number, [node.Change(number=1, version=3)] if number == 2 else [])
    async with opened(tmp_path, kv_placement=placement, device=device) as memory:
        assert [await numbers(memory, version) for version in range(4)] == [[], [0], [1, 0], [2, 0]]
        assert await fetch(memory, 1, 2) == [torch.ones(2, 2, 1, 4).tolist()]
        assert await fetch(memory, 1, 3) == await fetch(memory, 2, 2) == []
        for read in (numbers(memory, 4), fetch(memory, 0, 4)):
            with pytest.raises(Unavailable, match="version 3 of 4"):
                await read


@pytest.mark.parametrize("damage", DAMAGES)
async def test_a_damaged_segment_is_all_that_a_replica_must_be_sent_again(damage, tmp_path):
    async with opened(tmp_path) as memory:
        for number in range(3):
            await append(memory, number)
    DAMAGES[damage](segments(tmp_path)[1])
    async with opened(tmp_path) as memory:
        assert await memory.position(node.PositionRequest(bank=BANK)) == node.PositionResponse(position=1, gap_end=2)
        assert [await append(memory, 1), await numbers(memory, 3)] == [3, [2, 1, 0]]


@pytest.fixture
def verified(monkeypatch):
    """Gives every segment a sidecar, and lists the segments that are read whole."""
    paths, verify = [], stored.verify_segment
    monkeypatch.setattr(stored, "SIDECAR_BYTES", 0)
    monkeypatch.setattr(stored, "verify_segment", lambda path: paths.append(path) or verify(path))
    return paths


@pytest.mark.parametrize("damage", [None, "later format", *DAMAGES])
async def test_a_restart_reads_only_the_segments_whose_sidecar_is_unusable(damage, verified, tmp_path, monkeypatch):
    async with opened(tmp_path) as memory:
        for number in range(3):
            with monkeypatch.context() as patch:
                patch.setattr(sidecar, "FORMAT_VERSION", 1 + ((damage, number) == ("later format", 1)))
                await append(memory, number)
    if damage in DAMAGES:
        DAMAGES[damage](segments(tmp_path)[1].with_suffix(".keys"))
    for expected in (segments(tmp_path)[1:2] if damage else [], []):
        verified.clear()
        async with opened(tmp_path) as memory:
            assert await numbers(memory, 3) == [2, 1, 0] and verified == expected
            assert await fetch(memory, 1, 3) == [torch.ones(2, 2, 1, 4).tolist()]


async def test_no_damaged_byte_of_a_segment_that_was_opened_unread_reaches_an_answer(verified, tmp_path):
    async with opened(tmp_path) as memory:
        for number in range(2):
            await append(memory, number)
    files = {path: path.read_bytes() for path in tmp_path.rglob("0*.*")}
    victim, found = segments(tmp_path)[1], set()
    for place in range(len(files[victim]) - 1, 0, -13):
        for path, data in files.items():
            path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :] if path == victim else data)
        async with opened(tmp_path) as memory:
            with pytest.raises(Unavailable) as error:
                assert await numbers(memory, 2) == [1, 0]
                await fetch(memory, 1, 2)
            found.add("repaired" in str(error.value))
            assert not list(tmp_path.rglob(f"{victim.stem}.*"))
            assert [await append(memory, 1), await numbers(memory, 2)] == [2, [1, 0]]
    assert found == {False, True}  # Some on opening, and some on reading.


async def test_segments_that_were_opened_unread_are_checked_within_the_period(verified, tmp_path):
    async with opened(tmp_path) as memory:
        for number in range(3):
            await append(memory, number)
    async with opened(tmp_path) as memory:
        request = node.CompactRequest(bank=BANK, thorough=True)
        assert (await memory.compact(request)).done and not verified
        for part in memory.replicas[BANK.uuid].shard.parts:
            part.stored._opened -= 24 * 3600
        assert [(await memory.compact(request)).done for _ in range(4)] == [False, False, False, True]
        assert verified == segments(tmp_path)


async def test_calls_that_wait_together_share_a_scan_and_fail_alone(tmp_path):
    async with opened(tmp_path) as memory:
        for number in range(2):
            await append(memory, number)
        gate = threading.Event()
        busy = asyncio.create_task(memory._worker.run(gate.wait, 20))
        calls = asyncio.gather(*(numbers(memory, version) for version in (9, 2, 9, 1, 2)), return_exceptions=True)
        await eventually(lambda: len(memory._scans._calls) == 5)
        gate.set()
        outcomes = [outcome if isinstance(outcome, list) else type(outcome) for outcome in await calls]
        assert await busy and outcomes == [Unavailable, [1, 0], Unavailable, [0], [1, 0]]
        stats = (await memory.info(node.InfoRequest())).status.memory_stats
        assert (stats.queries, stats.scans) == (3, 1)


async def test_a_segment_of_a_later_format_is_refused_and_kept(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(segment_module, "FORMAT_VERSION", 99)
        async with opened(tmp_path) as memory:
            await append(memory, 0)
    async with opened(tmp_path) as memory:
        with pytest.raises(Mismatch, match="format 99"):
            await numbers(memory, 1)
    assert len(list(tmp_path.rglob("*.segment"))) == 1


async def test_what_does_not_belong_is_refused_before_it_is_written(tmp_path):
    async with opened(tmp_path) as memory:
        await append(memory, 0)
        with pytest.raises(Mismatch, match="weights other against w"):
            await append(memory, 1, bank=node.Bank(uuid=BANK.uuid, fingerprint={"weights": "other"}))
        with pytest.raises(InvalidArgument, match="shape"):
            await append(memory, 1, width=8)
        with pytest.raises(InvalidArgument, match="UUID"):
            await append(memory, 0, bank=node.Bank(uuid="../elsewhere"))
        with pytest.raises(Unavailable, match="another process"):
            MemoryNode(tmp_path, 0, NodeSettings(device="cpu"), None, TransportOptions(), None)
    assert len(list(tmp_path.rglob("*.segment"))) == 1
