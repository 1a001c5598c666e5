"""A stretch of a shard's log as one immutable file. docs/storage.md describes the format."""

import json
import os
import re
import zlib
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from memory_node.search.changes import Addition, Removal
from memory_node.storage.records import Records
from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import Corrupt, InvalidArgument, Mismatch
from msa_core.runtime.folders import make_private_folder, private_opener

FORMAT_VERSION = 4
NAME = re.compile(r"(?P<after>\d{16})-(?P<through>\d{16})-(?P<checksum>[0-9a-f]{8})\.segment")
_HEADER_BYTES = 1 << 20


class Stamp(NamedTuple):
    """The catalog's random mark on the log's positions up to this one, from the stamp before it."""

    position: int
    mark: int


@dataclass(frozen=True)
class Segment:
    after: int
    through: int
    fingerprint: Fingerprint
    layers: tuple[int, ...]
    # These two and `stamps` are kept as `Records`, since a shard may have millions.
    additions: Sequence[Addition]
    removals: Sequence[Removal]
    keys: Tensor | None = None  # [layers, chunks, heads, head size]
    kv: Tensor | None = None  # [layers, chunks, 2, KV heads, head size]
    # Passages that earlier versions of the bank see may have been purged from it.
    oldest: int = 0
    # In order. Positions after the last have the mark 0, as in format 2, which had no stamps.
    stamps: Sequence[Stamp] = ()
    # An adapted bank's, in int64: the terms of all passages end to end, and how many each passage has.
    terms: Tensor | None = None
    lengths: Tensor | None = None

    def mark_at(self, position: int) -> int:
        index = bisect_left(self.stamps, position, key=lambda stamp: stamp.position)
        return self.stamps[index].mark if index < len(self.stamps) else 0

    @property
    def chunks(self) -> numpy.ndarray:
        """Of each addition."""
        return numpy.asarray(self.additions)[:, 2]

    def __post_init__(self) -> None:
        for name, kind in (("additions", Addition), ("removals", Removal), ("stamps", Stamp)):
            object.__setattr__(self, name, Records(kind, getattr(self, name)))
        if not 0 <= self.after < self.through:
            raise InvalidArgument(f"({self.after}, {self.through}] isn't a stretch of a log")
        if (self.chunks < 1).any() or (self.additions and self.keys is None):
            raise InvalidArgument("every passage of a segment needs routing keys")
        expected = (len(self.layers), sum(self.chunks.tolist()))
        if not all(tensor is None or tensor.is_floating_point() for tensor in (self.keys, self.kv)):
            raise InvalidArgument("a segment's tensors must be floating point")
        for tensor, rank in ((self.keys, 4), (self.kv, 5)):
            if tensor is not None and (tensor.dim() != rank or tensor.shape[:2] != expected):
                raise InvalidArgument(f"a tensor of shape {list(tensor.shape)} isn't (layers, chunks) {expected}")
        if self.terms is not None and not self._terms_fit(self.terms):
            raise InvalidArgument("a segment's terms don't fit its passages")

    def _terms_fit(self, terms: Tensor) -> bool:
        if self.lengths is None or self.lengths.dtype != torch.int64 or terms.dtype != torch.int64:
            return False
        lengths = self.lengths.numpy()
        return lengths.shape == (len(self.additions),) and bool((lengths > 0).all()) and terms.shape == (lengths.sum(),)


def join_terms(parts: Sequence[Tensor]) -> tuple[Tensor | None, Tensor | None]:
    """Passages' terms as a segment's `terms` and `lengths`."""
    if not parts:
        return None, None
    terms = numpy.concatenate([part.numpy() for part in parts])
    return torch.from_numpy(terms), torch.tensor([len(part) for part in parts])


def join_chunks(parts: Sequence[Tensor]) -> Tensor | None:
    """Joins tensors [layers, chunks, ...] without torch's compute threads, which belong to the worker."""
    if not parts:
        return None
    if len({(part.dtype, part.shape[0], part.shape[2:]) for part in parts}) > 1:
        raise InvalidArgument("the passages' tensors differ in precision or shape")
    return torch.from_numpy(numpy.concatenate([part.view(torch.uint8).numpy() for part in parts], 1)).view(
        parts[0].dtype
    )


def write_segment(folder: Path, segment: Segment) -> Path:
    """Durable on return. The rename is the commit, so a crash leaves all of it or none."""
    tensors = {
        "additions": torch.from_numpy(numpy.asarray(segment.additions)),
        "removals": torch.from_numpy(numpy.asarray(segment.removals)),
        "stamps": torch.from_numpy(numpy.asarray(segment.stamps)),
        "keys": segment.keys,
        "kv": segment.kv,
        "terms": segment.terms,
        "lengths": segment.lengths,
    }
    header = {
        "format": FORMAT_VERSION,
        "after": segment.after,
        "through": segment.through,
        "oldest": segment.oldest,
        "layers": segment.layers,
        "fingerprint": vars(segment.fingerprint),
    }
    data = safetensors.torch.save(
        {name: tensor for name, tensor in tensors.items() if tensor is not None}, {"msa_segment": json.dumps(header)}
    )
    path = folder / f"{segment.after:016}-{segment.through:016}-{zlib.crc32(data):08x}.segment"
    draft = path.with_suffix(".draft")
    if not folder.exists():
        make_private_folder(folder)
        _sync(folder.parent)
    try:
        with open(draft, "wb", opener=private_opener) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
    _sync(folder)
    return path


def verify_segment(path: Path) -> None:
    checksum = 0
    with path.open("rb") as file:
        while piece := file.read(1 << 22):
            checksum = zlib.crc32(piece, checksum)
    if not path.stem.endswith(f"-{checksum:08x}"):
        raise Corrupt(f"{path} fails its checksum")


def map_segment(path: Path) -> Segment:
    """Its tensors are backed by the file, and are read when touched."""
    try:
        file = safe_open(path, framework="pt")
        header = json.loads(file.metadata()["msa_segment"])
        if header["format"] > FORMAT_VERSION:
            raise Mismatch(f"{path} has format {header['format']}; this release reads up to {FORMAT_VERSION}")
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        counts = [header["after"], header["through"], header["oldest"], *header["layers"]]
        if not all(type(count) is int and 0 <= count < 2**63 for count in counts):
            raise ValueError("a position or a layer isn't a whole number")
        tensors.setdefault("stamps", torch.empty(0, 2, dtype=torch.int64))
        if any(tensors[name].dtype != torch.int64 for name in ("additions", "removals", "stamps")):
            raise ValueError("its changes aren't whole numbers")
        return Segment(
            header["after"],
            header["through"],
            Fingerprint(**header["fingerprint"]),
            tuple(header["layers"]),
            Records(Addition, tensors["additions"].numpy()),
            Records(Removal, tensors["removals"].numpy()),
            tensors.get("keys"),
            tensors.get("kv"),
            header["oldest"],
            Records(Stamp, tensors["stamps"].numpy()),
            tensors.get("terms"),
            tensors.get("lengths"),
        )
    except (SafetensorError, InvalidArgument, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise Corrupt(f"{path} isn't a segment: {error}") from None


class Outline(NamedTuple):
    # Of the file's name and size, and of all that it holds but the keys and K/V.
    checksum: int
    # Where each tensor begins.
    offsets: dict[str, int]


def read_outline(path: Path) -> Outline:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            header = file.read(min(int.from_bytes(file.read(8), "little"), _HEADER_BYTES))
            spans = {name: entry["data_offsets"] for name, entry in json.loads(header).items() if name[0] != "_"}
            checksum = zlib.crc32(f"{path.name} {size} ".encode() + header)
            optional = [spans[name] for name in ("stamps", "terms", "lengths") if name in spans]
            for start, end in (spans["additions"], spans["removals"], *optional):
                checksum = zlib.crc32(
                    os.pread(file.fileno(), min(end - start, size), 8 + len(header) + start), checksum
                )
            return Outline(checksum, {name: 8 + len(header) + start for name, (start, _) in spans.items()})
    except (AttributeError, LookupError, OSError, OverflowError, TypeError, ValueError) as error:
        raise Corrupt(f"{path} isn't a segment: {error}") from None


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
