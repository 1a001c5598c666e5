"""Documents as the messages of a PutDocuments call."""

import asyncio
import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_server.client.results import Added
from msa_server.files.corpus import Corpus

log = logging.getLogger(__name__)

_BATCH_BYTES = 1 << 20
_BATCH_DOCUMENTS = 512
# While a file is slow to read, a message without documents tells the server that the upload hasn't stalled.
_HEARTBEAT_SECONDS = 10
# Not the event loop's own threads, which a few slow files would take from all of a server's other work.
_READERS = ThreadPoolExecutor(thread_name_prefix="msa-reader")


def put_requests(
    bank: str, documents: Iterable[api.Document], settings: api.BankSettings | None = None
) -> Iterator[api.PutDocumentsRequest]:
    """The messages of a PutDocuments call."""
    request, size = api.PutDocumentsRequest(bank=bank, settings=settings), 0
    for document in documents:
        if request.documents and (
            size + document.ByteSize() > _BATCH_BYTES or len(request.documents) == _BATCH_DOCUMENTS
        ):
            yield request
            request, size = api.PutDocumentsRequest(), 0
        request.documents.append(document)
        size += document.ByteSize()
    yield request


async def streamed(head: api.PutDocumentsRequest, documents: Iterable[api.Document]) -> Stream[api.PutDocumentsRequest]:
    """`head` has all but the documents. They are read on another thread, so that a server goes on answering."""
    requests = put_requests(head.bank, documents)
    while True:
        reading = asyncio.wrap_future(_READERS.submit(next, requests, None))
        try:
            while not (await asyncio.wait([reading], timeout=_HEARTBEAT_SECONDS))[0]:
                yield head
        finally:
            reading.cancel()
        if (request := reading.result()) is None:
            return
        request.MergeFrom(head)
        yield request


def documents_of(corpora: Sequence[Corpus]) -> Iterator[api.Document]:
    """Each corpus checks its own ids. This catches the same id in two of them."""
    for index, corpus in enumerate(corpora):
        for document in corpus:
            earlier = next((other for other in corpora[:index] if document.id in other), None)
            if earlier is None:
                yield document
            elif earlier.source != corpus.source:
                problem = f"{corpus.path}: the id {quoted(document.id)} is also in {earlier.path}, which comes first"
                corpus.problems.append(InvalidArgument(problem))


def warn_of(added: Added) -> None:
    """So that what was left out isn't missed by a caller who ignores the result."""
    for notice in added.notices:
        log.warning("%s", notice)
    left_out = [
        *added.problems,
        *(f"{c.held_by or 'another source'} already holds the id {quoted(c.id)}" for c in added.conflicts),
    ]
    if left_out:
        more = f", and {len(left_out) - 1} more" if len(left_out) > 1 else ""
        warnings.warn(f"not everything was added: {left_out[0]}{more}", stacklevel=3)
