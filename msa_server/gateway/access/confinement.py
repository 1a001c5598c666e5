"""Holds the current call to its key's filter, if that has one."""

from typing import Any

from google.protobuf.message import Message

from msa_core.errors import PermissionDenied, quoted
from msa_core.proto import api
from msa_server.gateway.access.keyring import KEY
from msa_server.gateway.catalog.filters import Filter, all_of, holds, parse_filter, required_values
from msa_server.gateway.text.memories import OWNER
from msa_server.metadata import leaves, plain, struct_of


def confinement() -> Filter | None:
    written = _written()
    return parse_filter(written) if written else None


def narrow(request: Message) -> None:
    """Adds the key's filter to a request's own. A key that is confined to one user's memories speaks for that user."""
    if not (within := confinement()):
        return
    user = required_values(within).get(OWNER)
    for each in request.requests if isinstance(request, api.BatchAskRequest) else [request]:
        if isinstance(each, api.AskRequest | api.SearchRequest | api.RememberRequest) and isinstance(user, str):
            each.user = each.user or user
        if isinstance(each, api.GenerateRequest) and each.HasField("memory"):
            _add_filter(each.memory)
        is_filtered = isinstance(each, api.DeleteDocumentsRequest) and bool(each.filter.fields)
        if is_filtered or isinstance(each, api.AskRequest | api.SearchRequest | api.ListDocumentsRequest):
            _add_filter(each)


def completed(metadata: dict[str, Any], within: Filter) -> dict[str, Any]:
    """With the values that the filter requires, where it has none."""
    given = {key for key, _ in leaves(metadata)}
    return metadata | {key: value for key, value in required_values(within).items() if key not in given}


def admit(document: api.Document, within: Filter) -> None:
    """Completes its metadata, and raises if the key couldn't then read it."""
    metadata = completed(plain(document.metadata), within)
    if not holds(within, metadata):
        raise PermissionDenied(f"the metadata of {quoted(document.id)} is outside the key's filter")
    document.metadata.CopyFrom(struct_of(metadata))


def _written() -> dict[str, Any]:
    return plain(key.filter) if (key := KEY.get()) else {}


def _add_filter(request: Any) -> None:
    request.filter.CopyFrom(struct_of(all_of(_written(), plain(request.filter))))
