"""Seeded fuzzing of what parses bytes from outside. Anything but a clean error or a sound result fails."""

import contextlib
import json
import math
import zlib

import safetensors.torch
import torch
from google.protobuf.struct_pb2 import Struct
from hypothesis import given, settings
from hypothesis import strategies as st

from memory_node.storage.placement import Placement
from memory_node.storage.shard import Shard
from memory_node.storage.stored import Stored
from msa_core.errors import Corrupt, InvalidArgument, Mismatch
from msa_core.proto import node
from msa_core.settings import NodeSettings
from msa_core.transport.frames import FrameReader
from msa_core.transport.tensors import tensor_of
from msa_server.cli.options.conditions import parse_conditions
from msa_server.gateway.catalog.filters import Group, Test, parse_filter
from msa_server.metadata import plain
from tests.support import stored
from tests.support.segments import segments

Test.__test__ = False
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
