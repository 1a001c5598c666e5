"""The client's calls."""

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeAlias, Unpack

from google.protobuf.struct_pb2 import Struct

from msa_core.errors import InvalidArgument, MsaError, error_for
from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_core.rpc.tls import Tls, TlsFiles
from msa_server.client import sourcing
from msa_server.client.connection import connect
from msa_server.client.link import Link
from msa_server.client.options import (
    AskOptions,
    BankOptions,
    Said,
    SearchOptions,
    ask_request,
    bank_settings,
    document_message,
    fitting,
    search_request,
    struct_option,
    turn_to_remember,
)
from msa_server.client.results import (
    Added,
    Answer,
    Bank,
    DailyUsage,
    Document,
    Event,
    SearchResult,
    Status,
    event_of,
    result_of,
)
from msa_server.client.retries import repeating
from msa_server.client.uploading import streamed, warn_of
from msa_server.files.corpus import Corpus
from msa_server.files.reading import Reading
from msa_server.gateway.text.memories import OWNER
from msa_server.services import DEFAULT_ADDRESS, DEFAULT_BANK, Api

PathLike: TypeAlias = str | os.PathLike[str]


class AsyncClient:
    """A gateway's client. It connects at its first call, and belongs to that call's event loop.

    Every call takes `timeout`, in seconds for all its attempts, and those on a bank take `bank`.
    The client's own are the defaults. Failures are subclasses of MsaError.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        api_key: str | None = None,
        tls: bool = False,
        tls_ca: PathLike | None = None,
        bank: str = DEFAULT_BANK,
        timeout: float | None = None,
        attempts: int = 3,
    ) -> None:
        """`address` is HOST:PORT of the gRPC port. It defaults to MSA_SERVER, and `api_key` to MSA_API_KEY."""
        address = address or os.environ.get("MSA_SERVER") or DEFAULT_ADDRESS
        if address.startswith(("http://", "https://")):
            raise InvalidArgument(f"give the gRPC port as HOST:PORT, such as {DEFAULT_ADDRESS}, and not a URL")
        key = (os.environ.get("MSA_API_KEY", "") if api_key is None else api_key).strip()
        secure = Tls(TlsFiles(authority=Path(tls_ca) if tls_ca else None)) if tls or tls_ca else None
        self.bank = bank
        self._link = Link(partial(connect, address, key, secure, attempts), timeout, attempts)

    @classmethod
    def embedded(
        cls,
        corpus: PathLike | None = None,
        *,
        model: PathLike | None = None,
        revision: str | None = None,
        data: PathLike | None = None,
        device: str = "auto",
        dtype: str = "auto",
        bank: str = DEFAULT_BANK,
        timeout: float | None = None,
    ) -> Self:
        """Runs the model in this process. The arguments are as `msa`'s flags; `model` defaults to MSA_MODEL."""
        from msa_server.client.embedded import Embedding  # Slow to import.

        source, folder = (None if path is None else Path(path).expanduser() for path in (corpus, data))
        embedding = Embedding(
            source, folder, os.fspath(model or os.environ.get("MSA_MODEL", "")), revision, device, dtype
        )
        return cls._over(Link(partial(embedding.open, bank), timeout), bank)

    async def __aenter__(self) -> Self:
        await self._link.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._link.close()

    async def ask(
        self, question: str, *, bank: str | None = None, timeout: float | None = None, **options: Unpack[AskOptions]
    ) -> Answer:
        request = ask_request(question, bank or self.bank, options)
        async with self._link.calling(timeout) as gateway:
            return result_of(Answer, [response async for response in gateway.ask(request)][-1].answer)

    async def stream(
        self, question: str, *, bank: str | None = None, timeout: float | None = None, **options: Unpack[AskOptions]
    ) -> Stream[Event]:
        """An answer as it is made. The last event is the whole Answer. Closing the stream cancels the request."""
        request = ask_request(question, bank or self.bank, options)
        async with aclosing(self._link.streaming(lambda gateway: gateway.ask(request), timeout)) as responses:
            async for response in responses:
                if event := event_of(response):
                    yield event

    async def batch(
        self,
        questions: Iterable[str],
        *,
        concurrency: int = 16,
        bank: str | None = None,
        timeout: float | None = None,
        **options: Unpack[AskOptions],
    ) -> list[Answer | MsaError]:
        """In the questions' order. One that fails has its error in its place, and spoils nothing."""
        if isinstance(questions, str):
            raise InvalidArgument("`batch` takes a list of questions; for one, use `ask`")
        requests = [ask_request(question, bank or self.bank, options) for question in questions]
        with fitting("concurrency"):
            request = api.BatchAskRequest(requests=requests, concurrency=concurrency)
        return [
            result_of(Answer, r.answer) if r.HasField("answer") else error_for(r.failure.code)(r.failure.message)
            async for r in self._link.streaming(lambda gateway: gateway.batch_ask(request), timeout)
        ]

    async def search(
        self,
        question: str,
        *,
        limit: int = 16,
        bank: str | None = None,
        timeout: float | None = None,
        **options: Unpack[SearchOptions],
    ) -> SearchResult:
        """Ranks passages, without answering."""
        request = search_request(question, bank or self.bank, limit, options)
        async with self._link.calling(timeout) as gateway:
            return result_of(SearchResult, await gateway.search(request))

    async def add(
        self,
        documents: Iterable[Document] | Mapping[str, str],
        *,
        wait: bool = True,
        ttl: float | None = None,
        bank: str | None = None,
        timeout: float | None = None,
    ) -> Added:
        """Adds or replaces by id. Returns once questions can find them, or without `wait` once they are stored."""
        given = [Document(*pair) for pair in documents.items()] if isinstance(documents, Mapping) else documents
        with fitting("the ttl"):
            head = api.PutDocumentsRequest(bank=bank or self.bank, background=not wait, ttl_seconds=ttl)
        async with self._link.calling(timeout) as gateway:
            outcome = await repeating(
                lambda: gateway.put_documents(streamed(head, map(document_message, given))),
                self._link.attempts if isinstance(given, Collection) else 1,  # An iterator can't be read again.
            )
        return result_of(Added, outcome, problems=[], skipped=[], deleted=[], notices=[])

    async def add_files(
        self,
        *paths: PathLike,
        metadata: Mapping[str, Any] | None = None,
        text_column: str = Reading.text,
        id_column: str = Reading.id,
        title_column: str = Reading.title,
        metadata_columns: Sequence[str] = (),
        encoding: str | None = None,
        ocr: bool = True,
        ignore: bool = True,
        replace: bool = False,
        wait: bool = True,
        ttl: float | None = None,
        bank: str | None = None,
        timeout: float | None = None,
    ) -> Added:
        """Folders and files, read as `msa add` reads them. What can't be read is a warning, and the rest is added."""
        reading = Reading(
            id=id_column,
            text=text_column,
            title=title_column,
            metadata_columns=tuple(metadata_columns),
            metadata=metadata or {},
            encoding=encoding,
            ocr=ocr,
            ignore=ignore,
        )
        with fitting("the ttl"):
            head = api.PutDocumentsRequest(bank=bank or self.bank, background=not wait, ttl_seconds=ttl)

        async def attempt(gateway: Api) -> Added:
            corpora = [Corpus(Path(path), reading) for path in paths]
            return (await sourcing.add(gateway, head, corpora, replace)).added(corpora)

        async with self._link.calling(timeout) as gateway:
            added = await repeating(partial(attempt, gateway), self._link.attempts)
        warn_of(added)
        return added

    async def remember(
        self,
        *turns: str | Said,
        user: str = "",
        metadata: Mapping[str, Any] | None = None,
        ttl: float | None = None,
        wait: bool = True,
        bank: str | None = None,
        timeout: float | None = None,
    ) -> list[str]:
        """Keeps notes or turns for `user` alone, or without one for everybody. Returns their ids."""
        with fitting("a memory"):
            keeping = api.Keeping(ttl_seconds=ttl, metadata=struct_option(metadata, "metadata"))
            request = api.RememberRequest(bank=bank or self.bank, user=user, keeping=keeping, background=not wait)
            request.turns.extend(map(turn_to_remember, turns))
        async with self._link.calling(timeout) as gateway:
            return list((await gateway.remember(request)).ids)

    async def forget(self, user: str, *, bank: str | None = None, timeout: float | None = None) -> int:
        """Deletes all of a user's memories, and returns how many."""
        return await self.delete(filter={OWNER: user}, bank=bank, timeout=timeout)

    async def get(self, id: str, *, bank: str | None = None, timeout: float | None = None) -> Document:
        with fitting("the id"):
            request = api.GetDocumentRequest(bank=bank or self.bank, id=id)
        async with self._link.calling(timeout) as gateway:
            return result_of(Document, (await gateway.get_document(request)).document)

    async def documents(
        self,
        *,
        filter: Mapping[str, Any] | None = None,
        match: str = "",
        bank: str | None = None,
        timeout: float | None = None,
    ) -> Stream[Document]:
        """In the order they were written: all, or those within `filter` whose id or title holds `match`."""
        with fitting("the request"):
            within = struct_option(filter, "a filter")
            request = api.ListDocumentsRequest(bank=bank or self.bank, filter=within, match=match)
        async with aclosing(self._link.streaming(lambda gateway: gateway.list_documents(request), timeout)) as pages:
            async for page in pages:
                for document in page.documents:
                    yield result_of(Document, document)

    async def delete(
        self,
        *ids: str,
        filter: Mapping[str, Any] | None = None,
        bank: str | None = None,
        timeout: float | None = None,
    ) -> int:
        """By ids or by a filter. Returns how many, once no question can find them. An unknown id stops it all."""
        with fitting("an id"):
            within = None if filter is None else struct_option(filter, "a filter") or Struct()
            request = api.DeleteDocumentsRequest(bank=bank or self.bank, ids=ids, filter=within)
        async with self._link.calling(timeout) as gateway:
            return (await gateway.delete_documents(request)).deleted

    async def create_bank(self, name: str, *, timeout: float | None = None, **settings: Unpack[BankOptions]) -> Bank:
        """`add` creates one too, with the default settings."""
        chosen = bank_settings(settings)
        with fitting("the name"):
            request = api.CreateBankRequest(name=name, settings=chosen)
        async with self._link.calling(timeout) as gateway:
            return result_of(Bank, (await gateway.create_bank(request)).bank)

    async def banks(self, *, timeout: float | None = None) -> list[Bank]:
        async with self._link.calling(timeout) as gateway:
            return [result_of(Bank, bank) for bank in (await gateway.list_banks(api.ListBanksRequest())).banks]

    async def delete_bank(self, name: str, *, timeout: float | None = None) -> None:
        """With all its documents."""
        async with self._link.calling(timeout) as gateway:
            await gateway.delete_bank(api.DeleteBankRequest(name=name))

    async def status(self, *, timeout: float | None = None) -> Status:
        async with self._link.calling(timeout) as gateway:
            return result_of(Status, await gateway.status(api.StatusRequest()))

    async def usage(
        self, *, key: str = "", bank: str = "", since: str = "", until: str = "", timeout: float | None = None
    ) -> list[DailyUsage]:
        """Of every bank unless one is named. Days are as 2026-01-31, in UTC. Only an admin sees other keys'."""
        with fitting("the request"):
            request = api.ListUsageRequest(key=key, bank=bank, since=since, until=until)
        pages = self._link.streaming(lambda gateway: gateway.list_usage(request), timeout)
        return [result_of(DailyUsage, row) async for page in pages for row in page.usage]

    @classmethod
    def _over(cls, link: Link, bank: str = DEFAULT_BANK) -> Self:
        client = cls.__new__(cls)
        client._link, client.bank = link, bank
        return client


def client_of(gateway: Api) -> AsyncClient:
    """For a gateway that somebody else opens and closes."""
    return AsyncClient._over(Link(lambda: contextlib.nullcontext(gateway)))
