"""What a shard keeps for each passage."""

import gc
import sys
from dataclasses import replace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from memory_node.search.changes import Addition, Removal
from memory_node.storage.placement import Placement
from memory_node.storage.segment import Segment, Stamp
from memory_node.storage.shard import Shard
from memory_node.storage.stored import Stored
from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.settings import NodeSettings
from tests.support import tiny

FINGERPRINT = Fingerprint.of(tiny.checkpoint())


def new_shard():
    return Shard("shard", Placement(NodeSettings(), torch.device("cpu"), None))


def append(shard, folder, numbers, **fields):
    """Each passage's K/V are its number."""
    after, values = shard.position, torch.tensor(numbers, dtype=torch.float32)
    additions = [Addition(number, after + 1, 1) for number in numbers]
    keys, kv = values.view(1, -1, 1, 1).clone(), values.view(1, -1, 1, 1, 1).repeat(1, 1, 2, 1, 1)
    segment = Segment(after, after + len(numbers), FINGERPRINT, (0,), additions, [], keys, kv)
    stored = Stored.create(folder, replace(segment, **fields))
    shard.apply(stored, stored.keys(rounded=True))


def test_it_is_no_python_object(tmp_path):
    shard, count = new_shard(), 20_000
    append(shard, tmp_path, [0])
    gc.collect()
    blocks = sys.getallocatedblocks()
    append(shard, tmp_path, range(1, count), stamps=[Stamp(position, 7) for position in range(2, count + 1)])
    append(shard, tmp_path, [count], removals=[Removal(number, count + 1) for number in range(0, count, 2)])
    gc.collect()
    assert sys.getallocatedblocks() - blocks < count / 20
    assert shard.fetch(0, [(6, count), (8, count + 1), (9, count + 1)]).keys() == {6, 9} and shard.mark_at(500) == 7


@settings(max_examples=25)
@given(st.permutations(range(40)), st.lists(st.integers(1, 9), min_size=1, max_size=12))
def test_a_passage_is_found_in_whatever_order_they_came(tmp_path_factory, numbers, sizes):
    shard, folder, added = new_shard(), tmp_path_factory.mktemp("parts"), 0
    for size in sizes:
        if part := numbers[added : added + size]:
            append(shard, folder, part)
            added += len(part)
    found = shard.fetch(0, [(number, shard.position) for number in range(-1, 42)])
    assert {number: int(kv.max()) for number, kv in found.items()} == {number: number for number in numbers[:added]}
