"""The rows that store a document, gathered so that many documents take few statements."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Table

from msa_core.proto import api
from msa_server.gateway.catalog import holdings
from msa_server.gateway.catalog.labels import label_rows
from msa_server.gateway.catalog.schema import documents, labels, passages
from msa_server.gateway.text.outline import Outline, Place
from msa_server.messages import seconds_in
from msa_server.metadata import plain
from msa_server.sources import content_digest


class Draft(NamedTuple):
    """A passage that is about to be stored."""

    text: str
    start: int
    page: int | None
    place: Place
    tokens: int = 0
    chunks: int = 0


class Author(NamedTuple):
    """Who has written a document."""

    # It came from --corpus.
    preloaded: bool = False
    # The name of its key.
    owner: str = ""


def outline_of(document: api.Document) -> Outline:
    return Outline(document.text if document.markdown else "")


def place_in(document: api.Document, outline: Outline, start: int, text: str) -> Place:
    headings, inherited = outline.headings(start, text)
    return Place(headings, inherited, outline.table_header(start), document.sheet, document.slides)


def origin_columns(document: api.Document) -> dict[str, Any]:
    """What may change while a document's passages stay as they are."""
    layout = {"markdown": document.markdown, "slides": document.slides, "sheet": document.sheet}
    return {"file": document.origin.file, "file_keys": sorted(document.origin.metadata_keys), "layout": _set(layout)}


def time_columns(document: api.Document) -> dict[str, float | None]:
    return {name: seconds_in(document, name) for name in ("time", "expires")}


def _set(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


class Rows:
    def __init__(self, db: Connection, uuid: str) -> None:
        self._db = db
        self._uuid = uuid
        self._pending: dict[Table, list[dict[str, Any]]] = {documents: [], passages: [], labels: []}
        # By owner, the bytes gained or lost since the last flush.
        self.held: Counter[str] = Counter()

    def add(
        self, document: api.Document, author: Author, version: int, first: int, placed: Sequence[tuple[Draft, int]]
    ) -> None:
        """`placed` has each passage with its shard. They are numbered from `first`."""
        metadata = plain(document.metadata)
        common = {"bank": self._uuid, "title": document.title, "metadata": metadata, **time_columns(document)}
        content = {"text": document.text, "page_starts": list(document.page_starts), "digest": content_digest(document)}
        size = len(document.title.encode()) + len(document.text.encode()) if author.owner else 0
        self.held[author.owner] += size
        origin = {"id": document.id, "version": version, "source": document.source, "size": size, **author._asdict()}
        self._pending[documents].append(common | content | origin | origin_columns(document))
        for number, (draft, shard) in enumerate(placed, first):
            stored = {"number": number, "shard": shard, "chunks": draft.chunks, "added": version}
            piece = {"document": document.id, "text": draft.text, "start": draft.start, "page": draft.page}
            self._pending[passages].append(common | stored | piece | {"place": _set(vars(draft.place))})
        self.label(metadata, first, len(placed))

    def label(self, metadata: dict[str, Any], first: int, count: int) -> None:
        self._pending[labels] += label_rows(self._uuid, first, count, metadata)

    def flush(self) -> None:
        for table, rows in self._pending.items():
            if rows:
                self._db.execute(table.insert(), rows)
                rows.clear()
        holdings.add(self._db, self._uuid, self.held)
        self.held.clear()
