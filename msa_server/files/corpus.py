"""Documents from a JSON or JSON Lines file, a text file, or a folder of text files."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from msa_core.errors import InvalidArgument, MsaError, NotFound, quoted
from msa_core.proto import api
from msa_server.files.decoding import read_text
from msa_server.files.records import read_records

TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".mdx", ".rst")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


@dataclass
class Corpus:
    source: str
    documents: list[api.Document] = field(default_factory=list)
    # Files and folders that couldn't be read, by id, with the reason.
    unreadable: dict[str, str] = field(default_factory=dict)
    # Files of other kinds, and empty ones.
    skipped: list[str] = field(default_factory=list)

    def lacks(self, id: str) -> bool:
        """True if the document is certainly gone. One that couldn't be read may still be there."""
        return id not in self._ids and not any(id == name or id.startswith(f"{name}/") for name in self.unreadable)

    @cached_property
    def _ids(self) -> set[str]:
        return {document.id for document in self.documents}


def read_corpus(path: Path) -> Corpus:
    path = path.expanduser()
    if not path.exists():
        raise NotFound(f"there is no file or folder {path}")
    corpus, suffix = Corpus(_printable(str(path.resolve()))), path.suffix.lower()
    if path.is_dir():
        _read_folder(path, corpus)
    elif suffix in JSON_SUFFIXES:
        _read_json(path, corpus)
    elif suffix in (*TEXT_SUFFIXES, ""):
        _read_file(path, _printable(path.name), corpus)
    else:
        raise InvalidArgument(f"can't read {path}: the known kinds are {' '.join(TEXT_SUFFIXES + JSON_SUFFIXES)}")
    return corpus


def _read_json(path: Path, corpus: Corpus) -> None:
    seen = set()
    for index, record in enumerate(read_records(path, "text")):
        given = record.text("id")
        if (id := given or str(index)) in seen:
            raise record.error(f"the id {quoted(id)} appears twice")
        seen.add(id)
        text, title = record.required("text"), record.text("title")
        corpus.documents.append(api.Document(id=id, text=text, title=title, source=corpus.source, derived_id=not given))


def _read_folder(root: Path, corpus: Corpus) -> None:
    name = root.resolve().name if root.name in ("", "..") else root.name

    def id_of(path: Path) -> str:
        return _printable((name / path.relative_to(root)).as_posix())

    def unlistable(error: OSError) -> None:
        corpus.unreadable[id_of(Path(error.filename))] = f"can't read {error.filename}: {error.strerror}"

    for folder, folders, files in os.walk(root, onerror=unlistable):
        folders[:] = sorted(child for child in folders if not child.startswith("."))
        for path in sorted(Path(folder, file) for file in files if not file.startswith(".")):
            # Reading a pipe would hang; a dangling link is reported as unreadable.
            if path.suffix.lower() not in TEXT_SUFFIXES or (path.exists() and not path.is_file()):
                corpus.skipped.append(id_of(path))
                continue
            try:
                _read_file(path, id_of(path), corpus)
            except MsaError as error:
                corpus.unreadable[id_of(path)] = str(error)


def _read_file(path: Path, id: str, corpus: Corpus) -> None:
    if (text := read_text(path)).strip():
        corpus.documents.append(api.Document(id=id, text=text, source=corpus.source, derived_id=True))
    else:
        corpus.skipped.append(id)


def _printable(name: str) -> str:
    """A file name needn't be valid UTF-8, and an id must be."""
    return os.fsencode(name).decode(errors="backslashreplace")
