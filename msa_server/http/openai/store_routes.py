"""/v1/vector_stores, with their files, batches and search."""

from collections import Counter
from collections.abc import Sequence

from fastapi import APIRouter

from msa_core.errors import NotFound, quoted
from msa_core.proto import api
from msa_server.client.results import Citation
from msa_server.gateway.catalog import records
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.records import Kind, Record
from msa_server.http.openai.files import Files
from msa_server.http.openai.objects import Object, PagingQuery, deleted, new_id
from msa_server.http.openai.sources import file_of
from msa_server.http.openai.store_bodies import AttributesBody, BatchBody, FileBody, SearchBody, StoreBody, StoreChange
from msa_server.http.openai.store_files import StoreFiles, status_of
from msa_server.http.openai.stores import Stores

_READ = api.SCOPE_READ
_WRITE = api.SCOPE_WRITE
_TAGS = ["OpenAI file search"]


def store_routes(stores: Stores, store_files: StoreFiles, files: Files) -> APIRouter:
    routes = APIRouter(prefix="/v1/vector_stores", tags=[*_TAGS])

    async def described(id: str) -> Object:
        bank, record, entries = await stores.bank(id, _READ), await stores.record(id), await store_files.every(id)
        return {
            "id": id,
            "object": "vector_store",
            "metadata": {},
            "last_active_at": None,
            **record.body,
            "name": record.body.get("name") or "",
            "created_at": int(record.created),
            "expires_at": record.expires and int(record.expires),
            "usage_bytes": sum(entry.size for entry in entries),
            **_progress(entries, bank),
        }

    @routes.post("")
    async def create_store(body: StoreBody) -> Object:
        """It makes a bank with a new name, and so needs the write scope on every bank."""
        for file_id in body.file_ids:
            await files.get(file_id)
        id = await stores.create(body.model_dump(exclude={"file_ids", "chunking_strategy"}, exclude_none=True))
        await store_files.add(id, [FileBody(file_id=file_id) for file_id in body.file_ids])
        return await described(id)

    @routes.get("")
    async def list_stores(paging: PagingQuery) -> Object:
        """Every bank that the key may read."""
        known = sorted([await stores.record(id) for id in await stores.ids()], key=lambda each: each.created)
        page = paging.page_of([{"id": record.id} for record in known])
        return page | {"data": [await described(each["id"]) for each in page["data"]]}

    @routes.get("/{store}")
    async def get_store(store: str) -> Object:
        return await described(store)

    @routes.post("/{store}")
    async def change_store(store: str, body: StoreChange) -> Object:
        await stores.change(store, body.model_dump(include=body.model_fields_set))
        return await described(store)

    @routes.delete("/{store}")
    async def delete_store(store: str) -> Object:
        await stores.delete(store)
        return deleted(store, "vector_store.deleted")

    @routes.post("/{store}/search")
    async def search_store(store: str, body: SearchBody) -> Object:
        queries = [body.query] if isinstance(body.query, str) else body.query
        hits = await stores.search(store, "\n".join(queries), body)
        data = [result_in(hit) | {"score": hit.score, "content": [{"type": "text", "text": hit.text}]} for hit in hits]
        return _lone_page("vector_store.search_results.page", data) | {"search_query": queries}

    return routes


def store_file_routes(stores: Stores, store_files: StoreFiles) -> APIRouter:
    routes = APIRouter(prefix="/v1/vector_stores/{store}/files", tags=[*_TAGS])

    async def described(entry: Record) -> Object:
        return _described_file(entry, await stores.bank(entry.holder, _READ))

    @routes.post("")
    async def add_store_file(store: str, body: FileBody) -> Object:
        [entry] = await store_files.add(store, [body])
        return await described(entry)

    @routes.get("")
    async def list_store_files(store: str, paging: PagingQuery) -> Object:
        bank = await stores.bank(store, _READ)
        return paging.page_of([_described_file(entry, bank) for entry in await store_files.every(store)])

    @routes.get("/{id}")
    async def get_store_file(store: str, id: str) -> Object:
        return await described(await store_files.get(store, id, _READ))

    @routes.get("/{id}/content")
    async def get_store_file_text(store: str, id: str) -> Object:
        documents = await store_files.documents(await store_files.get(store, id, _READ))
        texts = [{"type": "text", "text": document.text} for document in documents]
        return _lone_page("vector_store.file_content.page", texts)

    @routes.post("/{id}")
    async def change_store_file(store: str, id: str, body: AttributesBody) -> Object:
        entry = await store_files.get(store, id, _WRITE)
        return await described(await store_files.relabel(entry, body.attributes or {}))

    @routes.delete("/{id}")
    async def remove_store_file(store: str, id: str) -> Object:
        await store_files.get(store, id, _WRITE)
        await store_files.remove(store, id)
        return deleted(id, "vector_store.file.deleted")

    return routes


def batch_routes(stores: Stores, store_files: StoreFiles, catalog: Database) -> APIRouter:
    routes = APIRouter(prefix="/v1/vector_stores/{store}/file_batches", tags=[*_TAGS])

    async def find(store: str, id: str, scope: "api.Scope") -> tuple[Record, list[Record], Bank]:
        bank = await stores.bank(store, scope)
        if not (batch := await catalog.read(records.find, Kind.BATCH, store, id)):
            raise NotFound(f"the vector store {quoted(store)} has no batch {quoted(id)}")
        members = set(batch.body["file_ids"])
        return batch, [entry for entry in await store_files.every(store) if entry.id in members], bank

    async def described(store: str, id: str, scope: "api.Scope") -> Object:
        batch, entries, bank = await find(store, id, scope)
        head = {"id": id, "object": "vector_store.files_batch", "vector_store_id": store}
        return head | {"created_at": int(batch.created)} | _progress(entries, bank)

    @routes.post("")
    async def create_batch(store: str, body: BatchBody) -> Object:
        entries = await store_files.add(store, body.each())
        batch = Record(Kind.BATCH, store, new_id("vsfb_"), {"file_ids": [entry.id for entry in entries]})
        await catalog.write(records.SCOPE, records.put, batch)
        return await described(store, batch.id, _READ)

    @routes.get("/{id}")
    async def get_batch(store: str, id: str) -> Object:
        return await described(store, id, _READ)

    @routes.get("/{id}/files")
    async def list_batch_files(store: str, id: str, paging: PagingQuery) -> Object:
        _, entries, bank = await find(store, id, _READ)
        return paging.page_of([_described_file(entry, bank) for entry in entries])

    @routes.post("/{id}/cancel")
    async def cancel_batch(store: str, id: str) -> Object:
        """The files that are still being encoded leave the store."""
        _, entries, bank = await find(store, id, _WRITE)
        pending = [entry for entry in entries if status_of(entry, bank) == "in_progress"]
        for entry in pending:
            await store_files.remove(store, entry.id)
        return await described(store, id, _WRITE) | ({"status": "cancelled"} if pending else {})

    return routes


def result_in(passage: Citation) -> Object:
    """What a search's result says of its file. Attributes are never nested."""
    file_id, filename = file_of(passage)
    given = {key: value for key, value in passage.metadata.items() if key not in ("file_id", "filename")}
    attributes = {key: value for key, value in given.items() if isinstance(value, str | int | float)}
    return {"file_id": file_id, "filename": filename, "attributes": attributes}


def _described_file(entry: Record, bank: Bank) -> Object:
    return {
        "id": entry.id,
        "object": "vector_store.file",
        "vector_store_id": entry.holder,
        "created_at": int(entry.created),
        "status": status_of(entry, bank),
        "usage_bytes": entry.size,
        "attributes": entry.body["attributes"],
        "last_error": entry.body["last_error"],
        "chunking_strategy": {"type": "other"},
    }


def _progress(entries: Sequence[Record], bank: Bank) -> Object:
    counts = Counter(status_of(entry, bank) for entry in entries)
    by_status = {status: counts[status] for status in ("in_progress", "completed", "failed", "cancelled")}
    status = "in_progress" if counts["in_progress"] else "completed"
    return {"status": status, "file_counts": by_status | {"total": len(entries)}}


def _lone_page(kind: str, data: Sequence[Object]) -> Object:
    return {"object": kind, "data": data, "has_more": False, "next_page": None}
