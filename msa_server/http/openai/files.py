"""/v1/files: uploads that are kept as they came, each for the key that sent it, until a vector store reads them."""

import asyncio
import contextlib
import itertools
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import IO, Annotated

from fastapi import APIRouter, Form, Response, UploadFile
from fastapi.responses import StreamingResponse
from sqlalchemy import Connection

from msa_core.errors import NotFound, PermissionDenied, quoted
from msa_core.proto import api
from msa_server import limits
from msa_server.gateway.access.keyring import KEY, key_name
from msa_server.gateway.catalog import holdings, records
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.records import Kind, Record
from msa_server.http.openai.objects import Object, PagingQuery, deleted, new_id
from msa_server.http.parameters import file_name_of

_PART_BYTES = 4 << 20
# What an upload that broke off has left is deleted after so long.
_UPLOAD_SECONDS = 3600


class Files:
    def __init__(self, catalog: Database) -> None:
        self._catalog = catalog

    async def add(self, upload: UploadFile, purpose: str, ttl_seconds: float | None) -> Record:
        key = KEY.get()
        body = {"filename": file_name_of(upload) or "file", "purpose": purpose, "status": "uploading"}
        limits.require_short("the file's name", body["filename"], limits.FILTER_VALUE_CHARACTERS)
        limits.require_short("the purpose", purpose, limits.NAME_CHARACTERS)
        expires = time.time() + limits.require_ttl(ttl_seconds) if ttl_seconds is not None else None
        begun = Record(Kind.FILE, key_name(), new_id("file-"), body, size=upload.size or 0)

        def begin(db: Connection) -> None:
            records.put(db, replace(begun, expires=time.time() + _UPLOAD_SECONDS))
            holdings.require_within(db, begun.holder, key.storage_quota if key else 0)

        await self._catalog.write(records.SCOPE, begin)
        for number in itertools.count():
            if not (data := await upload.read(_PART_BYTES)):
                break
            await self._catalog.write(records.SCOPE, records.add_part, begun.id, number, data)
        whole = replace(begun, body=body | {"status": "processed"}, expires=expires)
        await self._catalog.write(records.SCOPE, records.put, whole)
        return whole

    async def get(self, id: str) -> Record:
        if file := await self._catalog.read(records.find, Kind.FILE, key_name(), id):
            return file
        raise NotFound(f"there is no file {quoted(id)}")

    async def every(self) -> list[Record]:
        files = await self._catalog.read(records.every, Kind.FILE, key_name())
        return [file for file in files if file.body["status"] == "processed"]

    async def delete(self, file: Record) -> None:
        await self._catalog.write(records.SCOPE, records.delete, Kind.FILE, file.holder, file.id)

    async def parts(self, file: Record) -> AsyncIterator[bytes]:
        for number in range(-(-file.size // _PART_BYTES)):
            if not (data := await self._catalog.read(records.part, file.id, number)):
                raise NotFound(f"the file {quoted(file.id)} has been deleted")
            yield data

    @contextlib.asynccontextmanager
    async def opened(self, file: Record) -> AsyncIterator[IO[bytes]]:
        with tempfile.TemporaryFile() as copy:
            async for data in self.parts(file):
                await asyncio.to_thread(copy.write, data)
            copy.seek(0)
            yield copy


def file_routes(files: Files, detach: Callable[[str], Awaitable[None]]) -> APIRouter:
    """`detach` takes a file out of every vector store."""
    routes = APIRouter(prefix="/v1/files", tags=["OpenAI file search"])

    @routes.post("")
    async def upload_file(
        file: UploadFile,
        purpose: Annotated[str, Form()] = "assistants",
        seconds: Annotated[float | None, Form(alias="expires_after[seconds]")] = None,
    ) -> Object:
        """It needs the write scope on some bank."""
        _require_a_writer()
        return _described(await files.add(file, purpose, seconds))

    @routes.get("")
    async def list_files(paging: PagingQuery) -> Object:
        return paging.page_of(list(map(_described, await files.every())))

    @routes.get("/{id}")
    async def get_file(id: str) -> Object:
        return _described(await files.get(id))

    @routes.get("/{id}/content")
    async def get_file_content(id: str) -> Response:
        file = await files.get(id)
        headers = {"content-length": str(file.size), "content-disposition": "attachment"}
        return StreamingResponse(files.parts(file), headers=headers, media_type="application/octet-stream")

    @routes.delete("/{id}")
    async def delete_file(id: str) -> Object:
        """It also leaves the vector stores that have it."""
        _require_a_writer()
        file = await files.get(id)
        await detach(id)
        await files.delete(file)
        return deleted(id, "file")

    return routes


def _require_a_writer() -> None:
    if (key := KEY.get()) and not any(grant.scope >= api.SCOPE_WRITE for grant in key.grants):
        raise PermissionDenied(f"the key {quoted(key.name)} lacks the write scope on any bank")


def _described(file: Record) -> Object:
    times = {"created_at": int(file.created), "expires_at": file.expires and int(file.expires)}
    return {"id": file.id, "object": "file", "bytes": file.size, **times, **file.body}
