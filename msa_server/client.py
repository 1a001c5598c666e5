"""Reaches a gateway over gRPC."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import cast

from msa_core.proto import api
from msa_core.rpc.remote import Remote
from msa_server.services import Api

_BATCH_BYTES = 1 << 20
_BATCH_DOCUMENTS = 512


@contextlib.asynccontextmanager
async def connect(address: str) -> AsyncIterator[Api]:
    remote = Remote(address, api.DESCRIPTOR.services_by_name.values())
    try:
        yield cast(Api, remote)
    finally:
        await remote.close()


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
