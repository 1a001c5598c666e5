"""Seeded fuzzing of what parses bytes from outside. Anything but a clean error or a sound result fails."""

import contextlib
import json
import math
import random
import zlib

import pytest
import safetensors.torch
import torch
from google.protobuf.struct_pb2 import Struct
from hypothesis import given, settings
from hypothesis import strategies as st

from memory_node.storage.placement import Placement
from memory_node.storage.segment import map_segment
from memory_node.storage.shard import Shard
from memory_node.storage.sidecar import _HEADER, Sidecar
from memory_node.storage.stored import Stored
from msa_core.errors import Corrupt, InvalidArgument, Mismatch, MsaError
from msa_core.proto import api, node
from msa_core.runtime.tasks import stream_of
from msa_core.settings import NodeSettings
from msa_core.transport.frames import FrameReader
from msa_core.transport.tensors import tensor_of
from msa_server.cli.options.conditions import parse_conditions
from msa_server.gateway.catalog.filters import Group, Test, parse_filter
from msa_server.gateway.snapshots.framing import Framer, records_of
from msa_server.metadata import plain
from tests.support import stored, tiny
from tests.support.cluster import put, restore, scores, snapshot, start_cluster
from tests.support.segments import segments

Test.__test__ = False
CASES = 150
many = settings(max_examples=250)
SEGMENT = segments(stored.ROOT / "format-3-native")[1].read_bytes()
HEADER_BYTES = 8 + int.from_bytes(SEGMENT[:8], "little")
HEADER = json.loads(json.loads(SEGMENT[8:HEADER_BYTES])["__metadata__"]["msa_segment"])

words = st.sampled_from(["a", "a.b", "", "$and", "$or", "$not", "$eq", "$ne", "$gt", "$in", "$nin", "$exists", "$x"])
values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers(-(2**64), 2**64) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=8,
)
frames = st.builds(
    node.TensorFrame,
    dtype=st.integers(0, 6),
    shape=st.lists(st.integers(-1, 3) | st.integers(-(2**63), 2**63 - 1), max_size=10)
    | st.lists(st.integers(1, 2), max_size=2),
    data=st.sampled_from([0, 1, 2, 4, 8, 16]).map(bytes),
)


@many
@given(st.lists(frames, max_size=5))
def test_tensor_frames(frames):
    with contextlib.suppress(InvalidArgument):
        tensors = list(map(tensor_of, FrameReader().feed(frames)))
        assert sum(t.nbytes for t in tensors) <= sum(len(f.data) for f in frames) and all(
            math.prod(t.shape) for t in tensors
        )


def open_segment(folder, data):
    """Under its right checksum, so that the reader itself meets the damage."""
    path = folder / f"{0:016}-{1:016}-{zlib.crc32(data):08x}.segment"
    path.write_bytes(data)
    with contextlib.suppress(Corrupt, Mismatch):
        opened, shard = Stored.open(path), Shard("fuzzed", Placement(NodeSettings(), torch.device("cpu"), None))
        shard.apply(opened, opened.keys(rounded=True))
        assert shard.position == opened.segment.through
    path.unlink()


@many
@given(
    edits=st.lists(st.tuples(st.integers(0, HEADER_BYTES + 40), st.integers(0, 255)), max_size=3),
    cut=st.none() | st.integers(0, len(SEGMENT)),
)
def test_a_segments_bytes(tmp_path, edits, cut):
    data = bytearray(SEGMENT)
    for place, byte in edits:
        data[place] = byte
    open_segment(tmp_path, bytes(data[:cut]))


tensors = st.builds(
    lambda shape, dtype, value: torch.full(shape, value).to(dtype),
    st.lists(st.integers(0, 3), max_size=5),
    st.sampled_from([torch.int64, torch.float32, torch.bool]),
    st.integers(-1, 3),
)


@many
@given(
    header=st.dictionaries(st.sampled_from([*HEADER, "oldest"]), values, max_size=1),
    entries=st.dictionaries(st.sampled_from(["additions", "removals", "keys", "kv"]), st.none() | tensors, max_size=3),
)
def test_a_segments_content(tmp_path, header, entries):
    content = {name: t for name, t in (safetensors.torch.load(SEGMENT) | entries).items() if t is not None}
    open_segment(tmp_path, safetensors.torch.save(content, {"msa_segment": json.dumps(HEADER | header)}))


@many
@given(st.dictionaries(words, values, max_size=3))
def test_filters(filter):
    struct = Struct()
    struct.update(filter)
    with contextlib.suppress(InvalidArgument):
        assert isinstance(parse_filter(plain(struct)), Test | Group)


@many
@given(st.lists(st.text('{}[]":,$=<>! a1.\\ud8e', max_size=20) | values.map(json.dumps), max_size=2))
def test_filters_as_typed(texts):
    with contextlib.suppress(InvalidArgument):
        assert isinstance(parse_conditions(texts), Struct)


@many
@given(
    edits=st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), max_size=2),
    resize=st.integers(-70, 70) | st.integers(-(10**5), 0),
    resealed=st.booleans(),
)
def test_a_sidecar(tmp_path, edits, resize, resealed):
    """`resealed` gives it the checksum of what it now holds."""
    segment, path = map_segment(segments(stored.ROOT / "format-3-native")[1]), tmp_path / "a.keys"
    sound = Sidecar.of(segment)
    sound.write(path, 7)
    original = path.read_bytes()
    data = bytearray(original + bytes(max(0, resize)))[: max(0, len(original) + resize)]
    for place, byte in edits if data else ():
        data[place % len(data)] = byte
    if resealed and len(data) >= _HEADER.size:
        data[_HEADER.size - 4 : _HEADER.size] = zlib.crc32(data[_HEADER.size :]).to_bytes(4, "little")
    path.write_bytes(data)
    if read := Sidecar.read(path, segment, 7):
        assert (resealed or data == original) and read.checksums.shape == sound.checksums.shape
        assert [part.shape for part in read.keys] == [part.shape for part in sound.keys]


def mutate(message, chance):
    """Changes one field, at any depth."""
    field = chance.choice(message.DESCRIPTOR.fields)
    value = getattr(message, field.name)
    is_map = field.message_type and field.message_type.GetOptions().map_entry
    numbers = [0, 1, 2, 3, 7, 1000, 2**31 - 1, -1]
    if is_map or chance.random() < 0.15:
        message.ClearField(field.name)
    elif field.is_repeated and len(value) and chance.random() < 0.4:
        value.append(value[-1]) if chance.random() < 0.5 else value.pop()
    elif field.message_type:
        if not field.is_repeated or len(value):
            mutate(chance.choice(value) if field.is_repeated else value, chance)
    else:
        by_type = {
            field.TYPE_STRING: ["", "0", "a/b", "\0"],
            field.TYPE_BYTES: [b"", b"\xff" * 4],
            field.TYPE_BOOL: [True, False],
        }
        new = chance.choice(by_type.get(field.type, numbers))
        with contextlib.suppress(ValueError):  # It is beyond the field's type.
            value.insert(0, new) if field.is_repeated else setattr(message, field.name, new)
            value.pop() if field.is_repeated and len(value) > 1 else None


@pytest.mark.parametrize("kind", ["native", "adapted"])
async def test_a_snapshots_records(kind, tmp_path):
    """Under their right checksums. It is restored and then answers, or is refused by name and leaves no bank."""
    model = tiny.checkpoint() if kind == "native" else tiny.ordinary(tmp_path / "model")
    async with start_cluster(tmp_path, model, grpc=False, shards=2) as cluster:
        await put(cluster.api, {"a": (tiny.CORPUS[22], {"n": 1}), "b": "Short."}, passage_tokens=40)
        whole, refused = await snapshot(cluster.api), 0
        for seed in range(CASES):
            chance, framer = random.Random(seed), Framer()
            records = [record async for record in records_of(stream_of([whole]))]
            index = chance.randrange(len(records))
            if chance.random() < 0.15:
                records[index : index + 1] = [records[index]] * chance.choice([0, 2])
            else:
                mutate(getattr(records[index], records[index].WhichOneof("content")), chance)
            data = bytearray(b"".join([*map(framer.frame, records), framer.end()]))
            if chance.random() < 0.1:
                data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
            try:
                await restore(cluster.api, bytes(data), name="copy")
            except MsaError as error:
                assert type(error) is not MsaError, (seed, error)
                assert len((await cluster.api.list_banks(api.ListBanksRequest())).banks) == 1
                refused += 1
                continue
            await scores(cluster.api, bank="copy")
            await cluster.api.delete_bank(api.DeleteBankRequest(name="copy"))
        assert 0.1 < refused / CASES < 0.9
