import contextlib
import uuid

import pytest
import torch

from memory_node import segment as segment_module
from memory_node.placement import Placement
from memory_node.service import MemoryNode
from msa_core.errors import InvalidArgument, Mismatch, Unavailable
from msa_core.proto import node
from msa_core.rpc.peers import Peers
from msa_core.rpc.tensors import pack, unpack
from msa_core.settings import NodeSettings
from msa_core.tasks import stream_of
from msa_core.worker import Worker
from tests.support.segments import DAMAGES, segments

BANK = node.Bank(uuid=uuid.UUID(int=1).hex, fingerprint=node.Fingerprint(weights="w", dtype="float32"), pooled_kv=True)


@contextlib.asynccontextmanager
async def opened(folder, **settings):
    with contextlib.closing(Worker()) as worker:
        memory = MemoryNode(folder, 0, NodeSettings(**{"device": "cpu"} | settings), Peers(), worker)
        try:
            yield memory
        finally:
            await memory.close()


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
            await append(memory, 1, bank=node.Bank(uuid=BANK.uuid, fingerprint={"weights": "other"}, pooled_kv=True))
        with pytest.raises(InvalidArgument, match="shape"):
            await append(memory, 1, width=8)
        with pytest.raises(InvalidArgument, match="UUID"):
            await append(memory, 0, bank=node.Bank(uuid="../elsewhere", pooled_kv=True))
        with pytest.raises(Unavailable, match="another process"):
            MemoryNode(tmp_path, 0, NodeSettings(device="cpu"), None, None)
    assert len(list(tmp_path.rglob("*.segment"))) == 1


def test_auto_placement_fills_the_device_and_gives_way_to_keys():
    placement, kv = Placement("auto", torch.device("cpu"), budget=1000), torch.zeros(100)
    placed = [placement.place(kv) for _ in range(3)]
    assert [pooled.on_device is not None for pooled in placed] == [True, True, False]
    placement.make_room_for_keys(500)
    assert [pooled.on_device is not None for pooled in placed] == [True, False, False]
    placement.release(500, set(placed))
    assert [placement.place(kv).on_device is not None for _ in range(3)] == [True, True, False]
