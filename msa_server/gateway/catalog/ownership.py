"""Who may replace a stored document, and what of it outlasts a replacement."""

from typing import Any, NamedTuple

from msa_core.proto import api
from msa_server import limits
from msa_server.metadata import plain, struct_of
from msa_server.sources import STANDARD_INPUT, UPLOAD


class Stored(NamedTuple):
    """Some columns of a document's row."""

    id: str
    digest: str
    source: str
    file: str
    file_keys: list[str]
    metadata: dict[str, Any]
    layout: dict[str, Any]
    time: float | None
    expires: float | None


def may_replace(new: api.Document, old: Stored) -> bool:
    """An id that the caller chose always replaces. One that was read from a source replaces only that source's own."""
    if not new.derived_id:
        return True
    file = new.origin.file
    if new.source == STANDARD_INPUT:  # Nothing says that two pipes carry the same thing.
        return False
    if new.source == UPLOAD and file:
        is_named_after_it = old.id == file or old.id.startswith(f"{file}#")
        return old.source == UPLOAD and (old.file == file or is_named_after_it)
    return old.source == new.source or bool(file and file in (old.file, old.source))


def holder_of(old: Stored) -> str:
    return f"the upload {old.file}" if old.source == UPLOAD and old.file else old.source


def with_given_metadata(new: api.Document, old: Stored) -> api.Document:
    """For a document that is read from a file again: metadata that a person gave it stays, until they give other."""
    incoming = plain(new.metadata)
    from_file = set(new.origin.metadata_keys)
    # If it has no file on record, the keys that the file has now are taken to have been the file's.
    was_from_file = old.file_keys if old.file else from_file
    # Those that the caller now gives, and those that the file has left empty.
    given_anew = incoming.keys() ^ from_file
    kept = {key: value for key, value in old.metadata.items() if key not in was_from_file and key not in given_anew}
    if not kept:
        return new
    merged = _copy(new)
    merged.metadata.CopyFrom(struct_of(incoming | kept))
    merged.origin.metadata_keys[:] = from_file - kept.keys()
    limits.require_document(merged)
    return merged


def with_stored_origin(new: api.Document, old: Stored) -> api.Document:
    """For the same text put through the API: it is still its file's, and the metadata that changed is the caller's."""
    incoming = plain(new.metadata)
    unchanged = [key for key in old.file_keys if key in incoming and incoming[key] == old.metadata.get(key)]
    relabelled = _copy(new)
    relabelled.source = old.source
    relabelled.markdown = new.markdown or old.layout.get("markdown", False)
    relabelled.origin.CopyFrom(api.Origin(file=old.file, metadata_keys=unchanged))
    return relabelled


def _copy(document: api.Document) -> api.Document:
    copy = api.Document()
    copy.CopyFrom(document)
    return copy
