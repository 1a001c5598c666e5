"""The files of a vector store. Each is some documents of the bank, with its id, name and attributes as metadata."""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from msa_core.errors import InvalidArgument, NotFound, Unsupported, quoted
from msa_core.proto import api
from msa_server.client.uploading import streamed
from msa_server.files.corpus import require_documents
from msa_server.files.reading import Reading
from msa_server.files.upload import Upload
from msa_server.gateway.access.confinement import completed, confinement
from msa_server.gateway.access.guard import Guard
from msa_server.gateway.catalog import records
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.filters import holds
from msa_server.gateway.catalog.records import Kind, Record
from msa_server.http.openai.files import Files
from msa_server.http.openai.store_bodies import Attributes, FileBody
from msa_server.http.openai.stores import Stores
from msa_server.metadata import plain, struct_of

# A call waits so long for its files to be encoded. Few programs poll before their first question.
_PATIENCE_SECONDS = 20.0
_POLL_SECONDS = 0.05


def status_of(entry: Record, bank: Bank) -> str:
    if entry.body["last_error"]:
        return "failed"
    is_pending = entry.body["bank"] == bank.uuid and entry.body["version"] > bank.visible_version
    return "in_progress" if is_pending else "completed"


class StoreFiles:
    def __init__(self, guard: Guard, catalog: Database, stores: Stores, files: Files) -> None:
        self._guard = guard
        self._catalog = catalog
        self._stores = stores
        self._files = files

    async def add(self, store: str, wanted: Sequence[FileBody]) -> list[Record]:
        """A file that can't be read is added as failed, and spoils nothing."""
        bank = await self._stores.bank(store, api.SCOPE_WRITE)
        files = [await self._files.get(each.file_id) for each in wanted]
        entries = [await self._add(bank, file, each.attributes or {}) for file, each in zip(files, wanted, strict=True)]
        give_up = time.monotonic() + _PATIENCE_SECONDS
        while any(status_of(entry, bank) == "in_progress" for entry in entries) and time.monotonic() < give_up:
            await asyncio.sleep(_POLL_SECONDS)
            bank = await self._stores.bank(store, api.SCOPE_WRITE)
        return entries

    async def every(self, store: str) -> list[Record]:
        return list(filter(_is_seen, await self._catalog.read(records.every, Kind.STORE_FILE, store)))

    async def get(self, store: str, id: str, scope: "api.Scope") -> Record:
        await self._stores.bank(store, scope)
        entry = await self._catalog.read(records.find, Kind.STORE_FILE, store, id)
        if entry and _is_seen(entry):
            return entry
        raise NotFound(f"the vector store {quoted(store)} has no file {quoted(id)}")

    async def documents(self, entry: Record) -> list[api.Document]:
        request = api.ListDocumentsRequest(bank=entry.holder, filter=struct_of({"file_id": entry.id}))
        return [document async for page in self._guard.list_documents(request) for document in page.documents]

    async def relabel(self, entry: Record, attributes: Attributes) -> Record:
        changed = replace(entry, body=entry.body | {"attributes": _confined(attributes)})
        documents = await self.documents(entry)
        for document in documents:
            own = {key: value for key, value in plain(document.metadata).items() if key not in entry.body["attributes"]}
            document.metadata.CopyFrom(struct_of(own | _metadata_of(changed)))
        await self._guard.put_documents(streamed(api.PutDocumentsRequest(bank=entry.holder), documents))
        await self._catalog.write(records.SCOPE, records.put, changed)
        return changed

    async def remove(self, store: str, id: str) -> None:
        await self._guard.delete_documents(api.DeleteDocumentsRequest(bank=store, filter=struct_of({"file_id": id})))
        await self._catalog.write(records.SCOPE, records.delete, Kind.STORE_FILE, store, id)

    async def remove_everywhere(self, id: str) -> None:
        for store in await self._catalog.read(records.holders_of, Kind.STORE_FILE, id):
            with contextlib.suppress(NotFound):
                await self.remove(store, id)

    async def _add(self, bank: Bank, file: Record, attributes: Attributes) -> Record:
        body = {"filename": file.body["filename"], "attributes": _confined(attributes), "bank": bank.uuid}
        entry = Record(Kind.STORE_FILE, bank.name, file.id, body | {"version": 0, "last_error": None}, size=file.size)
        async with self._files.opened(file) as data:
            upload = Upload([(body["filename"], data)], Reading(ignore=False))
            try:
                await asyncio.to_thread(require_documents, [upload])
            except (InvalidArgument, Unsupported) as error:
                entry.body["last_error"] = _failure(error)
            else:
                head = api.PutDocumentsRequest(bank=bank.name, background=True)
                entry.body["version"] = (
                    await self._guard.put_documents(streamed(head, _labelled(upload, entry)))
                ).version
                entry.body["last_error"] = _failure(upload.problems[0]) if upload.problems else None
        if entry.body["last_error"]:  # A part of a file mustn't pass for all of it.
            await self.remove(bank.name, file.id)
        await self._catalog.write(records.SCOPE, records.put, entry)
        return entry


def _labelled(documents: Iterable[api.Document], entry: Record) -> Iterator[api.Document]:
    for document in documents:
        document.id = f"{entry.id}/{document.id}"
        document.source = entry.id
        document.derived_id = False
        document.ClearField("origin")
        document.metadata.update(_metadata_of(entry))
        yield document


def _metadata_of(entry: Record) -> dict[str, Any]:
    return {**entry.body["attributes"], "file_id": entry.id, "filename": entry.body["filename"]}


def _confined(attributes: Attributes) -> dict[str, Any]:
    within = confinement()
    return completed(attributes, within) if within else attributes


def _is_seen(entry: Record) -> bool:
    within = confinement()
    return not within or holds(within, _metadata_of(entry))


def _failure(error: Exception) -> dict[str, str]:
    return {"code": "unsupported_file" if isinstance(error, Unsupported) else "invalid_file", "message": str(error)}
