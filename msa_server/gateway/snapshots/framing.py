"""A snapshot's bytes: a signature, a version, and records that each carry their length and checksum."""

import struct
import zlib
from collections.abc import AsyncIterator

from google.protobuf.message import DecodeError

from msa_core.errors import Corrupt, InvalidArgument, Mismatch
from msa_core.proto import snapshot
from msa_core.rpc.services import Stream

FORMAT_VERSION = 2

_SIGNATURE = b"MSA-SNAPSHOT"
_OPENING = struct.Struct(f"<{len(_SIGNATURE)}sI")
_FRAME = struct.Struct("<II")


class Framer:
    def __init__(self) -> None:
        self._records = 0

    def frame(self, record: snapshot.Record) -> bytes:
        opening = b"" if self._records else _OPENING.pack(_SIGNATURE, FORMAT_VERSION)
        self._records += 1
        data = record.SerializeToString()
        return opening + _FRAME.pack(len(data), zlib.crc32(data)) + data

    def end(self) -> bytes:
        return self.frame(snapshot.Record(end=snapshot.End(records=self._records)))


async def records_of(pieces: AsyncIterator[bytes]) -> Stream[snapshot.Record]:
    """All but the end record. It raises, at the latest after the last, unless the file is whole."""
    buffer, count = bytearray(), 0

    async def take(size: int) -> bytes:
        """Fewer only at the file's end."""
        while len(buffer) < size and (piece := await anext(pieces, None)) is not None:
            buffer.extend(piece)
        taken = bytes(buffer[:size])
        del buffer[:size]
        return taken

    async def need(size: int) -> bytes:
        if len(taken := await take(size)) < size:
            raise Corrupt(f"the snapshot is cut short after {count} records")
        return taken

    opening = await take(_OPENING.size)
    if len(opening) < _OPENING.size or not opening.startswith(_SIGNATURE):
        raise InvalidArgument("this isn't a snapshot; `msa snapshot` writes them")
    if not 1 <= (version := _OPENING.unpack(opening)[1]) <= FORMAT_VERSION:
        raise Mismatch(f"the snapshot has format {version}; this release reads 1 up to {FORMAT_VERSION}")
    while True:
        size, checksum = _FRAME.unpack(await need(_FRAME.size))
        record = _parse(await need(size), checksum)
        if record is None or record.HasField("header") != (count == 0):
            raise Corrupt(f"record {count} of the snapshot is damaged")
        if record.HasField("end"):
            if record.end.records != count or await take(1):
                raise Corrupt("the snapshot has more or fewer records than its end says")
            return
        count += 1
        yield record


def _parse(data: bytes, checksum: int) -> snapshot.Record | None:
    try:
        return snapshot.Record.FromString(data) if data and zlib.crc32(data) == checksum else None
    except DecodeError:
        return None
