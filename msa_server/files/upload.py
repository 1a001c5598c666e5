"""Files that came in a request. Their names are ids, and never reach the file system."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO

from msa_core.errors import InvalidArgument, MsaError, quoted
from msa_core.proto import api
from msa_server.files import folder, kinds
from msa_server.files.corpus import Corpus
from msa_server.files.opening import kind_of, open_data
from msa_server.files.reading import Reading
from msa_server.sources import UPLOAD


class Upload(Corpus):
    """Reads them as a folder's: a row without an id is `NAME#INDEX`."""

    def __init__(self, files: Sequence[tuple[str, IO[bytes]]], reading: Reading, id_prefix: str = "") -> None:
        super().__init__(Path("the upload"), reading)
        self.source = self._folder = UPLOAD
        self._files = files
        self._id_prefix = id_prefix

    def __contains__(self, id: object) -> bool:
        is_prefixed = isinstance(id, str) and id.startswith(self._id_prefix)
        return is_prefixed and super().__contains__(str(id).removeprefix(self._id_prefix))

    def _read_all(self) -> Iterator[api.Document]:
        for name, data in self._files:
            path = PurePosixPath(name)
            # A name with a folder in it comes from dropping that folder on the web page.
            reason = folder.reason_by_name(PurePosixPath(*path.parts[1:])) if len(path.parts) > 1 else ""
            if reason and self._reading.ignore:
                self._pass_over(name, reason)
                continue
            try:
                # A pickle can only be read whole, and a small one can fill any memory.
                if kind_of(path) in kinds.PICKLE:
                    raise InvalidArgument(f"can't read {quoted(name)}: a pickle can't be uploaded")
                for document in self._read_file(open_data(name, kind_of(path), data, self._reading), name, name):
                    document.id = self._id_prefix + document.id
                    yield document
            except MsaError as error:
                self.problems.append(error)
