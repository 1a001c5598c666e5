"""The process that runs the parsers. `isolation.py` starts it, and sends it one file after another."""

import contextlib
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.reduction import recvfds

from msa_core.errors import InvalidArgument, MsaError, describe
from msa_server.files import kinds
from msa_server.files.documents import epub, html, mail, ocr, opendocument, pdf, powerpoint, rtf, word
from msa_server.files.documents.text import Text
from msa_server.files.isolation import MEMORY_BYTES, Job, Report
from msa_server.files.opening import File
from msa_server.files.readers import Item, read_unparsed
from msa_server.files.rows import excel, opendocument_sheets
from msa_server.files.rows.binary_records import read_parquet

_BATCH_ITEMS = 256
_BATCH_SECONDS = 1.0
# Old web pages leave tags open, which nests their text hundreds deep.
_RECURSION_LIMIT = 8000


def read(file: File) -> Iterator[Item]:
    file = replace(file, kind=kinds.true_kind(file))
    file.data.seek(0)
    if file.kind in _DOCUMENTS:
        return iter([_DOCUMENTS[file.kind](file)])
    return _COLLECTIONS.get(file.kind, read_unparsed)(file)


def read_embedded(file: File) -> str:
    """All the text of a file that is within another."""
    if file.kind in kinds.PICKLE:
        raise InvalidArgument(f"{file.name} is a pickle")
    with _parsing(file):
        return "\n\n".join(item.as_markdown() if isinstance(item, Text) else item.as_lines() for item in read(file))


_DOCUMENTS: dict[str, Callable[[File], Text]] = {
    **dict.fromkeys(kinds.HTML, html.read),
    **dict.fromkeys(kinds.WORD, lambda file: word.read(file, read_embedded)),
    **dict.fromkeys(kinds.POWERPOINT, powerpoint.read),
    **dict.fromkeys(kinds.MAIL, lambda file: mail.read_message(file, read_embedded)),
    **dict.fromkeys(kinds.IMAGES, ocr.read_image),
    ".pdf": pdf.read,
    ".odt": opendocument.read_text,
    ".odp": opendocument.read_slides,
    ".rtf": rtf.read,
    ".epub": epub.read,
}
_COLLECTIONS: dict[str, Callable[[File], Iterator[Item]]] = {
    **dict.fromkeys(kinds.EXCEL, excel.read_xlsx),
    ".xls": excel.read_xls,
    ".ods": opendocument_sheets.read,
    ".parquet": read_parquet,
    ".mbox": lambda file: mail.read_mailbox(file, read_embedded),
}


@contextlib.contextmanager
def _parsing(file: File) -> Iterator[None]:
    try:
        yield
    except MsaError:
        raise
    except MemoryError:
        raise InvalidArgument(f"reading {file.name} takes more than {MEMORY_BYTES >> 30} GiB of memory") from None
    except RecursionError:
        raise InvalidArgument(f"the content of {file.name} is nested too deep") from None
    except Exception as error:
        # The parsers raise nearly anything on a damaged file.
        kind = file.kind.removeprefix(".").upper()
        raise InvalidArgument(f"{file.name} isn't a readable {kind} file: {describe(error)[:200]}") from None


def _serve(job: Job, descriptor: int, parent: Connection) -> None:
    batch: list[Item] = []
    sent_at = time.monotonic()

    def send(room_bytes: int = 0) -> None:
        nonlocal sent_at
        signal.alarm(0)
        parent.send(Report(batch, room_bytes=room_bytes))
        batch.clear()
        sent_at = time.monotonic()
        # The parent ends a parser that hangs. This is for one that has outlived its parent.
        signal.alarm(int(2 * job.patience_seconds) + 1)

    def send_if_due() -> None:
        if len(batch) >= _BATCH_ITEMS or time.monotonic() - sent_at > _BATCH_SECONDS:
            send()

    failure = None
    with open(descriptor, "rb") as data:
        file = File(job.name, job.kind, data, job.reading, show_progress=send_if_due, make_room=send)
        send()
        try:
            with _parsing(file):
                for item in read(file):
                    send_if_due()
                    batch.append(item)
        except MsaError as error:
            failure = error
    signal.alarm(0)
    parent.send(Report(batch, file.notes, failure))


def main() -> None:
    sys.setrecursionlimit(_RECURSION_LIMIT)
    # Not every system has this limit, and a lower one may be in force already.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    parent = Connection(int(sys.argv[1]))
    files = socket.socket(fileno=int(sys.argv[2]))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            job = parent.recv()
            [descriptor] = recvfds(files, 1)
            _serve(job, descriptor, parent)


if __name__ == "__main__":
    main()
