"""The documents of a folder, a file or standard input, read as they are asked for."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from msa_core.errors import InvalidArgument, MsaError, NotFound, quoted
from msa_core.proto import api
from msa_server.files import folder, kinds
from msa_server.files.documents import ocr
from msa_server.files.documents.text import Text
from msa_server.files.isolation import read_isolated
from msa_server.files.opening import STDIN, File, kind_of, open_file
from msa_server.files.readers import Item, read_unparsed
from msa_server.files.reading import Reading
from msa_server.files.rows.documents import RowDocuments
from msa_server.files.rows.record import MissingField, Record, field_name
from msa_server.limits import require_document
from msa_server.metadata import struct_of
from msa_server.sources import STANDARD_INPUT, UPLOAD

_EXAMPLES = 3
_HARMLESS_BYTES = 1 << 20


class Corpus:
    """Iterate it once. Whatever can't be read is noted, and the rest goes on."""

    def __init__(self, path: Path, reading: Reading | None = None) -> None:
        self.path = path.expanduser()
        self.source = STANDARD_INPUT if path == STDIN else printable(str(self.path.resolve()))
        self._reading = reading or Reading()
        self._folder = ""
        # For a single file: what its rows' ids begin with, in place of nothing or of the file's name.
        self._qualifier = ""
        # The files, by their absolute paths, that the bank already has documents of.
        self._tracked: Collection[str] = ()
        self._begin()

    def _begin(self) -> None:
        self.problems: list[MsaError] = []
        # Files of other kinds, and empty ones.
        self.skipped: list[str] = []
        # The files of records that were read to their end, with no row left out.
        self.tables: set[str] = set()
        # For a single file: the id of its first row, if that is one that we made up.
        self.first_row_id = ""
        self._passed_over: defaultdict[str, list[str]] = defaultdict(list)
        self._notes: list[str] = []
        self._ids: set[str] = set()
        # What may hold documents that weren't seen: files and folders by id, and any file of records.
        self._unread: set[str] = set()
        self._records_unread = False
        self._unseen_columns = list(self._reading.metadata_columns)
        self._documents = self._read()

    def __iter__(self) -> Iterator[api.Document]:
        return self._documents

    def __contains__(self, id: object) -> bool:
        return id in self._ids

    @property
    def count(self) -> int:
        """The documents read so far."""
        return len(self._ids)

    @property
    def may_be_one_table(self) -> bool:
        """False for a folder, for a kind that has no rows, and for a pipe, which can't be read again."""
        kind = self._reading.kind or kind_of(self.path)
        return not self._folder and self.path.is_file() and (kind in kinds.TABLES or kind not in kinds.KINDS)

    @property
    def passed_over(self) -> list[str]:
        """Files and folders that could have been read, by id."""
        return [id for ids in self._passed_over.values() for id in ids]

    @property
    def notices(self) -> list[str]:
        """A line for each reason to pass files over, and for each file that something was left out of."""
        reasons = [f"passed over {reason} ({len(ids):,}): {examples(ids)}" for reason, ids in self._passed_over.items()]
        return reasons + self._notes

    def again(self) -> "Corpus":
        """Another reading of the same folder or file."""
        other = Corpus(self.path, self._reading)
        other._qualifier = self._qualifier
        other._tracked = self._tracked
        return other

    def qualify_rows(self, qualifier: str) -> None:
        """Begins a single file again, with ids of the form QUALIFIER#ROW."""
        self._qualifier = qualifier
        self._begin()

    def keep_reading(self, files: Collection[str]) -> None:
        """Begins a folder again, and doesn't pass over these files, which the bank has."""
        self._tracked = files
        self._begin()

    def peek(self) -> bool:
        """Reads as far as the first document. False if there is none."""
        first = list(islice(self._documents, 1))
        self._documents = chain(first, self._documents)
        return bool(first)

    def lacks(self, id: str) -> bool:
        """After reading: true if the document is certainly gone. One that couldn't be read may be there."""
        if id in self._ids or (self.problems and not self._folder):
            return False
        edges = (index for index, character in enumerate(f"{id}#") if character in "/#")
        if any(id[:edge] in self._unread for edge in edges):
            return False
        # A record's own id doesn't tell which file it came from.
        is_path = id.startswith(f"{self._folder}/") and folder.is_readable(Path(id.partition("#")[0]))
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
        id = self._reading.stdin_id if self.path == STDIN else printable(self.path.name)
        return self._read_file(open_file(self.path, self._reading, self._reading.kind), id, self.source)

    def _read_folder(self) -> Iterator[api.Document]:
        root = self.path
        name = root.resolve().name if root.name in ("", "..") else root.name
        self._folder = printable(name) or "/"
        tracked = [
            Path(file).relative_to(self.source) for file in self._tracked if Path(file).is_relative_to(self.source)
        ]

        def id_of(path: Path) -> str:
            return printable((name / path.relative_to(root)).as_posix())

        def unlistable(error: OSError) -> None:
            self.problems.append(InvalidArgument(f"can't read {error.filename}: {error.strerror}"))
            self._miss(id_of(Path(error.filename)), records=True)

        for path, reason in folder.walk(root, self._reading.ignore, tracked, unlistable):
            id = id_of(path)
            origin = str(Path(self.source, printable(str(path.relative_to(root)))))
            # Reading a pipe would hang.
            is_readable = folder.is_readable(path) and (path.is_file() or not path.exists())
            if reason and (is_readable or path.is_dir()):
                self._pass_over(id, reason)
            elif is_readable:
                yield from self._read_found(open_file(path, self._reading), id, origin)
            else:
                self.skipped.append(id)

    def _read_found(self, opening: AbstractContextManager[File], id: str, origin: str) -> Iterator[api.Document]:
        """A file that the user didn't name, but only its folder."""
        kind = kind_of(Path(id))
        if kind in kinds.IMAGES and (reason := ocr.why_not(self._reading)):
            self._passed_over[f"images, because {reason}"].append(id)
            self._miss(id, records=False)
            return
        try:
            yield from self._read_file(opening, id, origin, self._reading.ignore and origin not in self._tracked)
        except MsaError as error:
            self._miss(id, records=kind in kinds.TABLES)
            if isinstance(error, MissingField):
                self.skipped.append(id)
            else:
                self.problems.append(error)

    def _read_file(
        self, opening: AbstractContextManager[File], id: str, origin: str, guards_secrets: bool = False
    ) -> Iterator[api.Document]:
        """`origin` names the file for good: by its absolute path, if it has one."""
        documents_before = self.count
        problems_before = len(self.problems)
        with opening as opened:
            file = replace(opened, kind=kinds.true_kind(opened))
            file.data.seek(0)
            qualified = self._qualifier or id
            rows = RowDocuments(file, qualified, f"{qualified}#" if self._folder or self._qualifier else "", self._ids)
            holds_many = False
            for index, item in enumerate(read_isolated(file) if self._isolates(file) else read_unparsed(file)):
                if guards_secrets and index == 0 and _holds_secret(file, item, rows):
                    self._pass_over(id, folder.SECRET)
                    return
                holds_many = isinstance(item, Record) or item.index is not None
                try:
                    if isinstance(item, Record):
                        yield self._row(item, index, rows, origin)
                    elif item.text.strip():
                        yield self._admit(_document_of(item, qualified if holds_many else id), {}, file.name, origin)
                except InvalidArgument as error:
                    if index == 0 and isinstance(error, MissingField):
                        raise MissingField(f"{error}; name another with --text-column or --id-column") from None
                    self.problems.append(error)
                    self._miss(id, records=holds_many)
            rows.finish()

        if notes := str(file.notes):
            self._notes.append(f"{file.name}: {notes}")
        if len(self.problems) > problems_before:
            return
        if self.count == documents_before:
            self.skipped.append(id)
            # A table without any row is more often a failed export than a wish to delete them all.
            if file.kind in kinds.TABLES:
                self._miss(id, records=True)
        elif holds_many and origin != STANDARD_INPUT:
            self.tables.add(origin)

    def _isolates(self, file: File) -> bool:
        """True if it is read in a process of its own. Any kind may unpack to far more than it seems."""
        is_doubtful = bool(file.packed) or self.source == UPLOAD
        return file.kind in kinds.PARSED or (is_doubtful and file.size() > _HARMLESS_BYTES)

    def _row(self, record: Record, index: int, rows: RowDocuments, origin: str) -> api.Document:
        self._unseen_columns = [name for name in self._unseen_columns if field_name(name) not in record.fields]
        document, metadata = rows.document(record, index)
        if not self._ids and rows.has_made_ids and not self._folder:
            self.first_row_id = document.id
        return self._admit(document, metadata, record.place, origin)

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
        document.source = self.source
        document.derived_id = True
        document.origin.CopyFrom(api.Origin(file=origin, metadata_keys=own_keys))
        return document

    def _pass_over(self, id: str, reason: str) -> None:
        self._passed_over[f"{reason}, which --no-ignore would read"].append(id)
        self._miss(id, records=False)

    def _miss(self, id: str, records: bool) -> None:
        self._unread.add(id)
        self._records_unread |= records


def require_documents(corpora: Sequence[Corpus]) -> None:
    """Raises if there are files, and none gives a document."""
    if any(corpus.peek() for corpus in corpora):
        return
    if problems := [problem for corpus in corpora for problem in corpus.problems]:
        raise problems[0]
    if barren := next((corpus for corpus in corpora if corpus.skipped or corpus.passed_over), None):
        cause = barren.notices[0] if barren.notices else "it is empty, or of kinds that aren't read"
        raise InvalidArgument(f"{barren.path} holds no text: {cause}")


def examples(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names[:_EXAMPLES])) + (", …" if len(names) > _EXAMPLES else "")


def printable(name: str) -> str:
    """A file name needn't be valid UTF-8, and an id must be."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _document_of(text: Text, id: str) -> api.Document:
    return api.Document(
        id=id if text.index is None else f"{id}#{text.index}",
        text=text.text.encode(errors="replace").decode(),
        title=text.short_title.encode(errors="replace").decode(),
        page_starts=text.page_starts,
        markdown=text.markdown,
        slides=text.slides,
    )


def _holds_secret(file: File, first: Item, rows: RowDocuments) -> bool:
    if isinstance(first, Text):
        return folder.holds_secret(file.kind, first.text)
    return not first.fault and not rows.has_text(first, 0) and folder.holds_secret(file.kind, first.as_lines())
