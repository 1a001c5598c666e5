"""Looks into replicas' folders, and damages them."""

import torch

from memory_node.storage.segment import map_segment, verify_segment
from tests.support import tiny


def _flip(path):
    with path.open("r+b") as file:
        file.seek(-9, 2)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 0x40]))


DAMAGES = {
    "flipped": _flip,
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "emptied": lambda path: path.write_bytes(b""),
    "missing": lambda path: path.unlink(),
}


def segments(folder):
    return sorted(folder.rglob("*.segment"))


def _contents(segment, sizes):
    return segment.kv.split(sizes, 1) if segment.terms is None else segment.terms.split(segment.lengths.tolist())


def holdings(folders):
    """The states of the passages that are there and not removed, by number. None may be there twice."""
    live = {}
    folders = folders if isinstance(folders, list) else [folders]
    for shard in {path.parent for folder in folders for path in segments(folder)}:
        own, position = {}, 0
        for path in segments(shard):
            verify_segment(path)
            segment = map_segment(path)
            assert segment.after == position
            position, sizes = segment.through, [addition.chunks for addition in segment.additions]
            states = zip(segment.keys.split(sizes, 1), _contents(segment, sizes), strict=True) if sizes else []
            changes = [(a.version, a.number, s) for a, s in zip(segment.additions, states, strict=True)]
            changes += [(removal.version, removal.number, None) for removal in segment.removals]
            for _, number, state in sorted(changes, key=lambda change: change[:2]):
                assert own.pop(number, None) is None or state is None
                own |= {number: state} if state else {}
        assert not own.keys() & live.keys()
        live |= own
    return live


def assert_agree(folders, numbers, exactly=True):
    """Each replica, a folder or a list of them, holds these passages, with the same states."""
    first, *others = (holdings(folder) for folder in folders)
    for held in (first, *others):
        assert held.keys() == numbers if exactly else held.keys() >= numbers
        torch.testing.assert_close([held[n] for n in numbers], [first[n] for n in numbers], **tiny.TOLERANCE)
