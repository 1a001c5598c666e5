"""The documents of a folder, a file or standard input, read as they are asked for."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from msa_core.errors import InvalidArgument, MsaError, NotFound, quoted
from msa_core.proto import api
from msa_server.files.extraction import DOCUMENT_READERS, read_plain
from msa_server.files.opening import STDIN, File, kind_of, open_file
from msa_server.files.record import MissingField, Record, field_name
from msa_server.files.records import RECORD_READERS
from msa_server.limits import require_document
from msa_server.metadata import struct_of
from msa_server.sources import STANDARD_INPUT

log = logging.getLogger(__name__)

KINDS = (*DOCUMENT_READERS, *RECORD_READERS)
# With separators, a currency or other digits than ASCII's. Not a code such as 007.
_FORMATTED_NUMBER = re.compile(r"(?![0-9]+$)[-+]?[$€£¥]?\s?\d[\d\s.,\uff0e]*[%€]?")


@dataclass(frozen=True)
class Reading:
    """How to read, where a file doesn't say. The names are of columns or keys."""

    id: str = "id"
    text: str = "text"
    title: str = "title"
    # A suffix that overrides a single file's own.
    kind: str | None = None
    metadata_columns: tuple[str, ...] = ()
    # For every document. A record's own takes precedence.
    metadata: Mapping[str, object] = field(default_factory=dict)
    # The id of a text on standard input.
    stdin_id: str = "stdin"


class Corpus:
    """Iterate it once. Whatever can't be read is noted, and the rest goes on."""

    def __init__(self, path: Path, reading: Reading | None = None) -> None:
        self.path = path.expanduser()
        self.source = STANDARD_INPUT if path == STDIN else _printable(str(self.path.resolve()))
        self.problems: list[MsaError] = []
        # Files of other kinds, empty ones, and tables with no text column.
        self.skipped: list[str] = []
        # The files of records that were read to their end, with no row left out.
        self.tables: set[str] = set()
        self._reading = reading or Reading()
        self._ids: set[str] = set()
        # What may hold documents that weren't seen: files and folders by id, and any file of records.
        self._unread: set[str] = set()
        self._records_unread = False
        self._unseen_columns = list(self._reading.metadata_columns)
        self._doubted: set[str] = set()
        self._folder = ""
        self._documents = self._read()

    def __iter__(self) -> Iterator[api.Document]:
        return self._documents

    @property
    def count(self) -> int:
        """The documents read so far."""
        return len(self._ids)

    def __contains__(self, id: object) -> bool:
        return id in self._ids

    def again(self) -> "Corpus":
        """Another reading of the same folder or file."""
        return Corpus(self.path, self._reading)

    def peek(self) -> bool:
        """Reads as far as the first document. False if there is none."""
        first = list(islice(self._documents, 1))
        self._documents = chain(first, self._documents)
        return bool(first)

    def lacks(self, id: str) -> bool:
        """After reading: true if the document is certainly gone. One that couldn't be read may be there."""
        if id in self._ids or (self.problems and not self._folder):
            return False
        if any(id == name or id.startswith((f"{name}/", f"{name}#")) for name in self._unread):
            return False
        # A record's own id doesn't tell which file it came from.
        is_path = id.startswith(f"{self._folder}/") and kind_of(Path(id.partition("#")[0])) in KINDS
        return is_path or not self._records_unread

    def _read(self) -> Iterator[api.Document]:
        try:
            yield from self._read_all()
            if self._unseen_columns and self._ids:
                raise InvalidArgument(f'no row of {self.path} has the metadata column "{self._unseen_columns[0]}"')
        except MsaError as error:
            self.problems.append(error)

    def _read_all(self) -> Iterator[api.Document]:
        if self.path != STDIN and self.path.is_dir():
            return self._read_folder()
        if self.path != STDIN and not self.path.exists():
            raise NotFound(f"there is no file or folder {self.path}")
        id = self._reading.stdin_id if self.path == STDIN else _printable(self.path.name)
        return self._read_file(open_file(self.path, self._reading.kind), id, self.source)

    def _read_folder(self) -> Iterator[api.Document]:
        root = self.path
        name = root.resolve().name if root.name in ("", "..") else root.name
        self._folder = _printable(name) or "/"

        def id_of(path: Path) -> str:
            return _printable((name / path.relative_to(root)).as_posix())

        def unlistable(error: OSError) -> None:
            self.problems.append(InvalidArgument(f"can't read {error.filename}: {error.strerror}"))
            self._miss(id_of(Path(error.filename)), records=True)

        for folder, folders, files in os.walk(root, onerror=unlistable):
            folders[:] = sorted(child for child in folders if not child.startswith("."))
            # Word keeps a "~$" file beside each document that it has open.
            for path in sorted(Path(folder, file) for file in files if not file.startswith((".", "~$"))):
                id, kind = id_of(path), kind_of(path)
                # Reading a pipe would hang, and a pickle among documents is rarely a corpus.
                if kind not in KINDS or kind == ".pkl" or (path.exists() and not path.is_file()):
                    self.skipped.append(id)
                    continue
                origin = str(Path(self.source, _printable(str(path.relative_to(root)))))
                try:
                    yield from self._read_file(open_file(path), id, origin)
                except MsaError as error:
                    self._miss(id, records=kind in RECORD_READERS)
                    if isinstance(error, MissingField):
                        self.skipped.append(id)
                    else:
                        self.problems.append(error)

    def _read_file(self, opening: AbstractContextManager[File], id: str, origin: str) -> Iterator[api.Document]:
        """`origin` names the file for good: by its absolute path, if it has one."""
        with opening as file:
            kind = file.kind or _sniff(file)
            if kind in RECORD_READERS:
                yield from self._read_records(RECORD_READERS[kind](file, self._reading.text), id, origin)
                return
            if kind not in DOCUMENT_READERS:
                raise InvalidArgument(f"can't read {file.name}: name its kind with --format, one of {' '.join(KINDS)}")
            reader = DOCUMENT_READERS[kind]
            document = reader(file)
            if reader is read_plain and document.text.count("\0") > len(document.text) / 50:
                raise InvalidArgument(f"{file.name} isn't text")
            if document.text.strip():
                document.id = id
                yield self._admit(document, {}, file.name, origin)
            else:
                self.skipped.append(id)

    def _read_records(self, records: Iterator[Record], file_id: str, origin: str) -> Iterator[api.Document]:
        names = self._reading
        documents_before, problems_before = self.count, len(self.problems)
        for index, record in enumerate(records):
            self._unseen_columns = [name for name in self._unseen_columns if field_name(name) not in record.fields]
            try:
                text, title, given = record.required(names.text), record.text(names.title), record.text(names.id)
                if names.id != Reading.id:
                    record.required(names.id)
                id = given or (f"{file_id}#{index}" if self._folder else str(index))
                document = api.Document(id=id, text=text, title=title)
                metadata = record.metadata(names.metadata_columns)
                self._admit(document, metadata, record.place, origin)
                self._doubt_numbers(record, metadata)
            except InvalidArgument as error:
                if index == 0 and isinstance(error, MissingField):
                    raise MissingField(f"{error}; name another with --text-column or --id-column") from None
                self.problems.append(error)
                self._miss(file_id, records=True)
                continue
            yield document
        if self.count > documents_before and len(self.problems) == problems_before and origin != STANDARD_INPUT:
            self.tables.add(origin)

    def _admit(self, document: api.Document, metadata: Mapping[str, object], place: str, origin: str) -> api.Document:
        columns = self._reading.metadata_columns
        own_keys = [str(key) for key in metadata if key not in columns]
        # An empty cell takes away what an earlier reading of its column gave.
        own_keys += [name for name in columns if name not in metadata and name not in self._reading.metadata]
        try:
            if metadata := {**self._reading.metadata, **metadata}:
                document.metadata.CopyFrom(struct_of(metadata))
            require_document(document)
        except InvalidArgument as error:
            raise InvalidArgument(f"{place}: {error}") from None
        if document.id in self._ids:
            raise InvalidArgument(f"{place}: the id {quoted(document.id)} appears twice; the first is kept")
        self._ids.add(document.id)
        document.source, document.derived_id = self.source, True
        document.origin.CopyFrom(api.Origin(file=origin, metadata_keys=own_keys))
        return document

    def _doubt_numbers(self, record: Record, metadata: Mapping[str, object]) -> None:
        """1,200 could be either of two numbers, so it stays text, which a range of numbers doesn't match."""
        for name in self._reading.metadata_columns if record.cells else ():
            value = metadata.get(name)
            if isinstance(value, str) and name not in self._doubted and _FORMATTED_NUMBER.fullmatch(value):
                self._doubted.add(name)
                log.warning(
                    '%s: "%s" holds %s, which is kept as text; write numbers as 1200.5',
                    record.place,
                    name,
                    quoted(value),
                )

    def _miss(self, id: str, records: bool) -> None:
        self._unread.add(id)
        self._records_unread |= records


def require_documents(corpora: Sequence[Corpus]) -> None:
    """Raises if there are files, and none gives a document."""
    if not any(corpus.peek() for corpus in corpora):
        if problems := [problem for corpus in corpora for problem in corpus.problems]:
            raise problems[0]
        if barren := next((corpus for corpus in corpora if corpus.skipped), None):
            raise InvalidArgument(f"{barren.path} holds no text; the kinds that are read are {' '.join(KINDS)}")


def _sniff(file: File) -> str:
    """The kind of a file with no suffix, such as standard input."""
    head = file.head(1024)
    for magic, kind in ((b"%PDF", ".pdf"), (b"PAR1", ".parquet"), (b"PK\x03\x04", ".docx")):
        if head.startswith(magic):
            return kind
    # Without marks, zeros and space, whatever the encoding.
    start = head.translate(None, b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").lower()
    if start.startswith((b'{"', b'["', b"[{", b"[]")):
        return ".json"
    return ".html" if start.startswith((b"<!doctypehtml", b"<html")) else ".txt"


def _printable(name: str) -> str:
    """A file name needn't be valid UTF-8, and an id must be."""
    return os.fsencode(name).decode(errors="backslashreplace")
