"""Gives each kind of file to its reader."""

from collections.abc import Iterator
from typing import TypeAlias

from msa_core.errors import InvalidArgument
from msa_server.files import kinds
from msa_server.files.documents.plain import read_plain
from msa_server.files.documents.text import Text
from msa_server.files.opening import File
from msa_server.files.rows.binary_records import read_pickle
from msa_server.files.rows.csv_records import read_csv
from msa_server.files.rows.json_records import read_json
from msa_server.files.rows.record import Record

Item: TypeAlias = Text | Record


def read_unparsed(file: File) -> Iterator[Item]:
    """The kinds that need no parser but Python's own."""
    if file.kind in kinds.PLAIN:
        return iter([read_plain(file, markdown=file.kind in kinds.MARKDOWN)])
    if file.kind in kinds.JSON:
        return read_json(file)
    if file.kind in kinds.CSV:
        return read_csv(file)
    if file.kind in kinds.PICKLE:
        return read_pickle(file)
    if replacement := kinds.REPLACEMENTS.get(file.kind):
        raise InvalidArgument(f"can't read {file.name}: save it as {replacement}")
    raise InvalidArgument(f"can't read {file.name}: it is of no kind that is read; if it is, name that with --format")
