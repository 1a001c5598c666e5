"""The file in a default data folder that says which corpus it is for, and how to know that corpus at another path."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

from msa_core.errors import Corrupt, Mismatch
from msa_core.runtime.folders import write_private

FORMAT_VERSION = 1
_NAME = "corpus.json"
_SAMPLED_FILES = 32
_SAMPLED_BYTES = 4096


@dataclass(frozen=True)
class CorpusRecord:
    # Empty for the folder that has no corpus.
    path: str
    # A hash of the opening of some of its files, by their paths within it.
    sample: dict[str, str]

    @classmethod
    def of(cls, corpus: Path | None) -> Self:
        if corpus is None:
            return cls("", {})
        digests = ((name, _opening_digest(corpus / name)) for name in _files_in(corpus))
        return cls(str(corpus), dict(islice(((name, each) for name, each in digests if each), _SAMPLED_FILES)))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        try:
            fields = json.loads((folder / _NAME).read_bytes())
            if fields["format"] > FORMAT_VERSION:
                raise Mismatch(
                    f"{folder / _NAME} has format {fields['format']}; this release reads up to {FORMAT_VERSION}"
                )
            return cls(fields["path"], fields["sample"])
        except FileNotFoundError:
            return None
        except (KeyError, TypeError, ValueError):
            raise Corrupt(f"{folder / _NAME} is damaged; delete it, or give --data") from None

    def write(self, folder: Path) -> None:
        if self != self.read(folder):
            draft = folder / f"{_NAME}.draft"
            write_private(draft, json.dumps({"format": FORMAT_VERSION, **vars(self)}))
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(folder / _NAME)

    def moved_to(self, corpus: Path) -> bool:
        """True if its path is gone, and at least half of the sample is at the other."""
        if os.path.lexists(self.path):
            return False
        same = sum(_opening_digest(corpus / name) == digest for name, digest in self.sample.items())
        return same > 0 and 2 * same >= len(self.sample)


def _files_in(corpus: Path) -> Iterator[str]:
    if corpus.is_file():
        yield ""
    for folder, folders, files in os.walk(corpus):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (os.path.relpath(Path(folder, name), corpus) for name in sorted(files) if not name.startswith("."))


def _opening_digest(path: Path) -> str:
    """Empty for what isn't a file with something to read."""
    try:
        if not path.is_file():
            return ""
        with path.open("rb") as file:
            opening = file.read(_SAMPLED_BYTES)
    except OSError:
        return ""
    return hashlib.sha256(opening).hexdigest()[:16] if opening else ""
