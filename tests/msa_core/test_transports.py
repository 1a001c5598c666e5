"""Pieces between a sender and a receiver, on each transport."""

import asyncio
import contextlib
import os
import signal
import subprocess
from pathlib import Path

import numpy
import psutil
import pytest
import torch

from msa_core.errors import InvalidArgument, Mismatch, Unavailable
from msa_core.proto import node
from msa_core.rpc.peers import Peers
from msa_core.rpc.tls import Tls, TlsFiles
from msa_core.runtime.tasks import cancel, queued
from msa_core.settings import NodeSettings
from msa_core.transport import streamed
from msa_core.transport.interface import TransportOptions
from msa_core.transport.receiver import Receiver
from msa_core.transport.rows import Rows
from msa_core.transport.sender import HOST, Sender
from msa_core.transport.slabs import PAGE_BYTES, Slabs
from tests.support.cluster import eventually
from tests.support.transports import (
    PIECE_BYTES,
    TRANSPORTS,
    doomed_receiver,
    needs_linux,
    needs_nixl,
    put,
    sender_process,
    serving_sender,
)


@pytest.fixture
async def peers():
    async with contextlib.aclosing(Peers()) as peers:
        yield peers


def random_bytes(size):
    return torch.randint(0, 256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size))


def whole(memory, width=4096):
    return Rows(memory, width, numpy.arange(len(memory) // width))


@pytest.mark.parametrize("width", [4, 132, 4096])
def test_rows_are_read_and_written_alike_by_every_build(build, width):
    memory, indices = random_bytes(50 * width), numpy.array([7, 8, 9, 0, 49, 3])
    rows, out, expected = Rows(memory, width, indices), torch.empty(6 * width, dtype=torch.uint8), memory.clone()
    rows.read_into(out)
    assert torch.equal(out.view(6, -1), memory.view(50, -1)[indices])
    rows.write(out.flip(0).numpy().data)
    expected.view(50, -1)[indices] = out.flip(0).view(6, -1)
    assert torch.equal(memory, expected) and (rows.extents()[:, 1] // width).tolist() == [3, 1, 1, 1]
    with pytest.raises(IndexError):
        Rows(memory, width, indices + 1)


def test_a_buffers_bytes_are_reused_only_when_it_has_gone_and_a_bursts_slabs_are_given_back():
    slabs = Slabs(kept_bytes=PIECE_BYTES)
    first, second, large = (slabs.allocate(size, HOST) for size in (10, 10, PIECE_BYTES))
    assert (second.slab, second.offset) == (first.slab, PAGE_BYTES) and large.slab is not first.slab
    del first
    assert slabs.allocate(10, HOST).offset == 2 * PAGE_BYTES
    slabs.trim()
    place = large.place
    assert slabs.find(place).size == PIECE_BYTES
    del second, large
    assert slabs.allocate(10, HOST).offset == 0
    slabs.trim()
    with pytest.raises(InvalidArgument):
        slabs.find(place)


def test_a_message_framed_by_hand_is_one_that_protobuf_reads():
    buffer = Slabs().allocate(300_000, HOST)
    buffer.bytes.copy_(random_bytes(300_000))
    [message] = streamed.messages_of([buffer, buffer])
    assert node.ReadResponse.FromString(message).data == 2 * buffer.bytes.numpy().tobytes()


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_pieces_land_in_their_rows_and_nowhere_else(transport, peers):
    sender, receiver, width = Sender(TransportOptions()), Receiver(peers, TransportOptions(transport)), 264
    memory = torch.zeros(20_000 * width, dtype=torch.uint8)
    order = numpy.random.default_rng(0).permutation(20_000)
    targets = [Rows(memory, width, indices) for indices in (order[:1], order[1:1], order[1:9000], order[9000:9050])]
    pieces = [random_bytes(rows.size) for rows in targets]
    async with serving_sender(sender) as address:
        await receiver.require_wanted(address)
        put(sender, "t", pieces[0])
        due = iter(targets)
        pulling = asyncio.create_task(receiver.pull(address, "t", len(pieces), lambda _: next(due)))
        await eventually(memory.any)  # Before the others exist.
        for piece in pieces[1:]:
            put(sender, "t", piece)
        assert (await pulling).bytes == 9050 * width
    assert torch.equal(memory.view(-1, width)[order[:9050]].flatten(), torch.cat(pieces))
    assert not memory.view(-1, width)[order[9050:]].any()
    assert not sender._tickets and not any(slab.buffers for slab in sender.slabs._slabs.values())


@needs_linux
@pytest.mark.parametrize(
    ("sends", "wants", "same_host", "expected"),
    [
        ({}, {}, True, "shared"),
        ({"guarded": True}, {"guarded": True}, True, "shared"),
        ({"wanted": "grpc"}, {}, True, "grpc"),
        pytest.param({}, {}, False, "nixl", marks=needs_nixl),
        ({"guarded": True}, {"guarded": True}, False, "grpc"),
        ({"guarded": True}, {}, False, "grpc"),
        pytest.param(*[{"wanted": "nixl", "guarded": True}] * 2, False, "nixl", marks=needs_nixl),
    ],
)
async def test_the_best_that_both_ends_allow_and_that_works_is_chosen(sends, wants, same_host, expected, peers):
    sender = Sender(TransportOptions(**sends))
    if not same_host:  # There, its process's number is another's, whose file of that number is something else.
        sender.slabs.allocate(1, HOST).slab.file.descriptor = 0
    async with serving_sender(sender) as address:
        assert (await Receiver(peers, TransportOptions(**wants)).link(address)).name == expected
    assert (sender._agent is not None) == (expected == "nixl")


@needs_nixl
@pytest.mark.parametrize(
    ("peers", "loopback", "offered"),
    [
        (Peers(), True, True),
        (Peers(secret="s"), True, False),
        (Peers(secret="s"), False, True),
        (Peers(Tls(TlsFiles())), False, False),
    ],
)
def test_auto_never_opens_nixls_port_on_a_node_that_keeps_strangers_out(peers, loopback, offered):
    assert (node.TRANSPORT_NIXL in TransportOptions.of(NodeSettings(), peers, loopback).allowed) == offered


@needs_linux
async def test_a_named_transport_that_cant_reach_the_sender_is_refused_with_the_cause(peers):
    async with serving_sender(Sender(TransportOptions("grpc"))) as address:
        with pytest.raises(Mismatch, match=r"--kv-transport shared can't reach .* doesn't offer shared"):
            await Receiver(peers, TransportOptions("shared")).require_wanted(address)
    with pytest.raises(InvalidArgument, match="auto, shared, nixl or grpc, not 'rdma'"):
        TransportOptions.of(NodeSettings(kv_transport="rdma"), peers, True)


async def test_a_sender_that_has_given_up_on_a_slow_receiver_never_lets_its_call_end_well(peers):
    sender, requests = Sender(TransportOptions(seconds=0.1)), asyncio.Queue()
    put(sender, "t", random_bytes(4096))
    for request in (node.PullRequest(transport=node.TRANSPORT_GRPC, ticket="t", pieces=1), node.PullRequest()):
        requests.put_nowait(request)
    async with serving_sender(sender) as address:
        with pytest.raises(Unavailable, match=r"more than 0\.1 s"):
            [response async for response in peers.transfer(address).pull(queued(requests))]
    assert not sender._tickets


async def test_a_piece_of_another_size_than_its_rows_is_refused(peers):
    sender, memory = Sender(TransportOptions()), torch.zeros(4096, dtype=torch.uint8)
    put(sender, "t", random_bytes(8192))
    async with serving_sender(sender) as address:
        with pytest.raises(Mismatch, match="8192 bytes of KV where 4096"):
            await Receiver(peers, TransportOptions()).pull(address, "t", 1, lambda _: whole(memory))
    assert not memory.any()


@pytest.mark.long
@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("ending", ["cancel", "timeout", "death"])
async def test_nothing_lands_after_a_transfer_has_ended_though_its_sender_wakes(transport, ending, peers):
    receiver = Receiver(peers, TransportOptions(transport, seconds=3))
    memory = torch.zeros(PIECE_BYTES, dtype=torch.uint8)
    with sender_process() as (process, address):
        await receiver.require_wanted(address)
        await receiver.pull(address, "0", 1, lambda _: whole(memory))
        assert (memory == 7).all()

        def freeze_and_locate(piece):
            process.send_signal(signal.SIGSTOP)
            frozen.set()
            return whole(memory)

        frozen = asyncio.Event()
        pulling = asyncio.create_task(receiver.pull(address, "1", 1, freeze_and_locate))
        await frozen.wait()
        await asyncio.sleep(0.2)  # For its call to be on its way.
        if ending == "cancel":
            await cancel(pulling)
        else:
            if ending == "death":
                process.kill()
            with pytest.raises(Unavailable):
                await pulling

        memory.zero_()  # It has changed hands.
        process.send_signal(signal.SIGCONT)
        await asyncio.sleep(1)
        assert not memory.any()
        if ending != "death":
            await receiver.pull(address, "2", 1, lambda _: whole(memory))
            assert (memory == 7).all()


@pytest.mark.long
@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_receiver_that_dies_or_freezes_in_mid_transfer_harms_no_other(transport, fate, peers):
    memory = torch.zeros(PIECE_BYTES, dtype=torch.uint8)
    with sender_process() as (_, address), doomed_receiver(address, transport, fate) as doomed:
        await eventually(lambda: psutil.Process(doomed.pid).status() in ("zombie", "stopped"), 60)
        receiver = Receiver(peers, TransportOptions(transport))
        for ticket in "12":
            await receiver.require_wanted(address)
            await receiver.pull(address, ticket, 1, lambda _: whole(memory.zero_()))
            assert (memory == 7).all()
            doomed.kill()
            await asyncio.sleep(0.3)


@needs_linux
async def test_no_other_user_can_open_a_slab_and_none_outlives_its_killed_sender(peers):
    def locate(piece):
        files.append(piece.file)
        return whole(memory)

    def is_mapped():
        return files[0].name in Path("/proc/self/maps").read_text()

    files, memory = [], torch.zeros(PIECE_BYTES, dtype=torch.uint8)
    with sender_process() as (process, address):
        await Receiver(peers, TransportOptions()).pull(address, "0", 1, locate)
        path = Path(f"/proc/{process.pid}/fd/{files[0].descriptor}")
        assert path.stat().st_mode & 0o777 == 0o600 and is_mapped()
        assert not any(each.path.startswith("/dev/shm") for each in psutil.Process(process.pid).memory_maps())
        if os.geteuid() == 0:
            reads = [subprocess.run(["head", "-c1", path], user=user, capture_output=True) for user in (0, 65534)]
            assert [bool(read.stdout) for read in reads] == [True, False]
    await eventually(lambda: not is_mapped(), 5)
