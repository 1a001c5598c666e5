"""Files that came in a request. Their names are ids, and never reach the file system."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO

from msa_core.errors import InvalidArgument, MsaError, quoted
from msa_core.proto import api
from msa_server.files.corpus import KINDS, Corpus, Reading
from msa_server.files.opening import kind_of, open_data
from msa_server.sources import UPLOAD

# A pickle can only be read whole, and a small one can fill any memory.
_KINDS = tuple(kind for kind in KINDS if kind != ".pkl")


class Upload(Corpus):
    """Reads them as a folder's: a row without an id is `NAME#INDEX`."""

    def __init__(self, files: Sequence[tuple[str, IO[bytes]]], reading: Reading) -> None:
        super().__init__(Path("the upload"), reading)
        self.source = self._folder = UPLOAD
        self._files = files

    def _read_all(self) -> Iterator[api.Document]:
        for name, data in self._files:
            try:
                if (kind := kind_of(PurePosixPath(name))) and kind not in _KINDS:
                    raise InvalidArgument(f"can't read {quoted(name)}: the kinds that are read are {' '.join(_KINDS)}")
                yield from self._read_file(open_data(name, kind, data), name, name)
            except MsaError as error:
                self.problems.append(error)
