"""Compares a folder or a file with what a bank holds: which documents are its own, and which have gone from it."""

import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api
from msa_server.files.corpus import Corpus
from msa_server.metadata import plain, struct_of
from msa_server.sources import content_digest


class Held(NamedTuple):
    """A stored document, without its text. A bank may have millions, so it is kept small."""

    id: str
    source: str
    file: str
    digest: int
    # The metadata that didn't come from its file, if any.
    given: dict[str, Any] | None

    @classmethod
    def of(cls, listed: api.Document) -> Self:
        origin = listed.origin
        given = {key: value for key, value in plain(listed.metadata).items() if key not in origin.metadata_keys}
        source, file = sys.intern(listed.source), sys.intern(origin.file or listed.source)
        return cls(listed.id, source, file, _shortened(origin.digest), given or None)

    @property
    def likely_file(self) -> str:
        """For a folder's document. Format 2 kept no file, which is then told from the id."""
        return self.file if self.file != self.source else f"{self.source}/{_within_folder(self.id).partition('#')[0]}"


class Gone(NamedTuple):
    """The ids of documents that a source no longer has."""

    # Their content is there under another id.
    renamed: list[str]
    # Their table was read whole, without them.
    dropped: list[str]
    # Their file isn't there, which may be an accident such as a missing mount.
    missing: list[str]


class Tracker:
    """Pass each of the corpus's documents through `adopt`, and then ask what has `gone`."""

    def __init__(self, corpus: Corpus, held: Iterable[Held], earlier_corpora: Collection[str] = ()) -> None:
        """It reads the corpus once more if the bank has a source that may be this one at another place."""
        self.corpus = corpus
        by_source: defaultdict[str, list[Held]] = defaultdict(list)
        for document in held:
            by_source[document.source].append(document)
        own = by_source.pop(corpus.source, [])
        inside = [source for source in by_source if Path(source).is_relative_to(corpus.source)]
        # Added on their own, from files within the folder.
        self._inner = [document for source in inside for document in by_source.pop(source)]
        moved = _moved_here(corpus, by_source, earlier_corpora)
        self._moved_ids = {document.id for document in moved}
        self._own = {document.id: document for document in own + moved}
        # What people gave the documents, for finding it again under a new id.
        self._given_by_digest = {each.digest: each.given for each in own + moved if each.given}
        self._given_by_path = {_within_folder(each.id): each.given for each in moved if each.given}
        self._digests: set[int] = set()

    @property
    def count(self) -> int:
        """Of the stored documents that came from it."""
        return len(self._own) + len(self._inner)

    def adopt(self, document: api.Document) -> None:
        """Lets it replace its own earlier self, and gives it that one's metadata if its id has changed."""
        digest = _shortened(content_digest(document))
        self._digests.add(digest)
        if document.id in self._moved_ids:
            document.derived_id = False
        elif document.id not in self._own:
            given = self._given_by_path.get(_within_folder(document.id)) or self._given_by_digest.get(digest)
            if given:
                document.metadata.CopyFrom(struct_of(given | plain(document.metadata)))

    def gone(self) -> Gone:
        corpus = self.corpus
        lacked = [document for document in self._own.values() if corpus.lacks(document.id)]
        lacked += [document for document in self._inner if document.id not in corpus and has_vanished(document.file)]
        if corpus.passed_over:
            # A row that has its own id, and no file on record, may be from a table that was passed over.
            lacked = [each for each in lacked if each.file != corpus.source or "/" in each.id]
        gone = Gone([], [], [])
        for document in lacked:
            if document.digest in self._digests:
                gone.renamed.append(document.id)
            elif document.file in corpus.tables or corpus.source in corpus.tables:
                gone.dropped.append(document.id)
            else:
                gone.missing.append(document.id)
        return gone


def _moved_here(corpus: Corpus, by_source: dict[str, list[Held]], earlier_corpora: Collection[str]) -> list[Held]:
    """The documents of the sources that are this one under an earlier path.

    That is a path that is gone, or was the bank's --corpus, if half of the smaller of the two is in the other.
    """
    candidates = [source for source in by_source if source in earlier_corpora or has_vanished(source)]
    if not candidates or not (corpus.path.is_dir() or corpus.path.is_file()):  # A pipe can't be read twice.
        return []
    digests = {document.id: _shortened(content_digest(document)) for document in corpus.again()}
    contents = set(digests.values())
    moved = []
    for source in candidates:
        held = by_source[source]
        shared = len(contents.intersection(document.digest for document in held))
        clash = next((each.id for each in held if digests.get(each.id, each.digest) != each.digest), None)
        if shared and 2 * shared >= min(len(held), len(digests)):
            moved += held
        elif clash is not None and source in earlier_corpora:
            if not has_vanished(source):
                raise InvalidArgument(
                    f"the bank follows another corpus, {source}, which also has the id {quoted(clash)}; "
                    "nothing was changed. Give this one its own --bank or --data"
                )
            moved += held
    return moved


def has_vanished(path: str) -> bool:
    """False for what isn't a path, and for one that can't be looked at or whose name isn't valid UTF-8."""
    if not Path(path).is_absolute() or "\\x" in path:
        return False
    try:
        os.lstat(path)
    except (OSError, ValueError) as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _shortened(digest: str) -> int:
    return int(digest[:15], 16)


def _within_folder(id: str) -> str:
    """A file's id without the folder's own name."""
    return id.partition("/")[2] or id
