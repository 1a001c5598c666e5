"""The public API behind its keys, with each call counted."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeAlias, TypeVar

from google.protobuf.message import Message

from msa_core.errors import DeadlineExceeded, InvalidArgument, PermissionDenied, quoted
from msa_core.kv.keys import digest
from msa_core.proto import api
from msa_core.rpc.handling import BEARER
from msa_core.rpc.services import Response, SingleCall, Stream, StreamedCall
from msa_core.runtime.fairness import CALLER
from msa_server import limits
from msa_server.gateway import monitoring
from msa_server.gateway.access import confinement
from msa_server.gateway.access.keyring import KEY, Keyring
from msa_server.gateway.access.ledger import Ledger
from msa_server.gateway.access.rates import Rates
from msa_server.gateway.catalog.keys import EVERY_BANK, allows
from msa_server.gateway.monitoring import Monitor
from msa_server.services import DEFAULT_BANK, Api

Sent = TypeVar("Sent", bound=Message)
# The banks that a request needs its scope on.
BanksOf: TypeAlias = Callable[[Sent], Iterable[str]]

_READ = api.SCOPE_READ
_WRITE = api.SCOPE_WRITE
_ADMIN = api.SCOPE_ADMIN
_HAS_PAID = ContextVar("has_paid", default=False)


class Guard:
    """Has each of the API's calls, with the scope that it needs. The caller's secret comes from `BEARER`."""

    def __init__(
        self, gateway: Api, keyring: Keyring, rates: Rates, ledger: Ledger, monitor: Monitor, upload_seconds: float
    ) -> None:
        self._ledger = ledger
        self._keyring = keyring
        self._rates = rates
        self._upload_seconds = upload_seconds
        self._monitor = monitor

        self.ask = self._streamed("Ask", gateway.ask, _READ, lambda r: [r.bank])
        self.batch_ask = self._streamed(
            "BatchAsk", gateway.batch_ask, _READ, lambda r: {ask.bank for ask in r.requests}
        )
        self.search = self._single("Search", gateway.search, _READ, lambda r: [r.bank])
        self.generate = self._streamed(
            "Generate", gateway.generate, _READ, lambda r: [r.memory.bank] if r.HasField("memory") else []
        )

        self.tokenize = self._single("Tokenize", gateway.tokenize, _READ, _no_bank)
        self.detokenize = self._single("Detokenize", gateway.detokenize, _READ, _no_bank)
        self.embed = self._single("Embed", gateway.embed, _READ, lambda r: filter(None, [r.bank]))
        self.rerank = self._single("Rerank", gateway.rerank, _READ, lambda r: filter(None, [r.bank]))

        self.put_documents = self._upload("PutDocuments", gateway.put_documents, _WRITE, lambda r: [r.bank])
        self.get_document = self._single("GetDocument", gateway.get_document, _READ, lambda r: [r.bank])
        self.list_documents = self._streamed("ListDocuments", gateway.list_documents, _READ, lambda r: [r.bank])
        self.delete_documents = self._single("DeleteDocuments", gateway.delete_documents, _WRITE, lambda r: [r.bank])
        self.remember = self._single("Remember", gateway.remember, _WRITE, lambda r: [r.bank])

        self.create_bank = self._single("CreateBank", gateway.create_bank, _WRITE, lambda r: [r.name])
        self.list_banks = self._single("ListBanks", gateway.list_banks, _READ, _no_bank)
        self.delete_bank = self._single("DeleteBank", gateway.delete_bank, _ADMIN, lambda r: [r.name])
        self.compact_bank = self._single("CompactBank", gateway.compact_bank, _ADMIN, lambda r: [r.name])
        self.reindex_bank = self._single("ReindexBank", gateway.reindex_bank, _ADMIN, lambda r: [r.name])
        self.snapshot_bank = self._streamed("SnapshotBank", gateway.snapshot_bank, _ADMIN, lambda r: [r.name])
        # With no name given, the snapshot could name any bank.
        self.restore_bank = self._upload("RestoreBank", gateway.restore_bank, _ADMIN, lambda r: [r.name or EVERY_BANK])

        self.status = self._single("Status", gateway.status, _READ, _no_bank)
        self.add_shard = self._single("AddShard", gateway.add_shard, _ADMIN, _every_bank)
        self.drain_shard = self._single("DrainShard", gateway.drain_shard, _ADMIN, _every_bank)
        self.profile_node = self._streamed("ProfileNode", gateway.profile_node, _ADMIN, _every_bank)

        self.get_models = self._single("GetModels", gateway.get_models, _ADMIN, _every_bank)
        self.add_model = self._single("AddModel", gateway.add_model, _ADMIN, _every_bank)
        self.shift_traffic = self._single("ShiftTraffic", gateway.shift_traffic, _ADMIN, _every_bank)
        self.retire_model = self._single("RetireModel", gateway.retire_model, _ADMIN, _every_bank)
        self.cancel_model = self._single("CancelModel", gateway.cancel_model, _ADMIN, _every_bank)

        self.get_cache_stats = self._single("GetCacheStats", gateway.get_cache_stats, _ADMIN, _every_bank)
        self.reset_cache = self._single("ResetCache", gateway.reset_cache, _ADMIN, _every_bank)
        self.evict_session = self._single("EvictSession", gateway.evict_session, _READ, _no_bank)

        self.create_key = self._single("CreateKey", gateway.create_key, _ADMIN, _every_bank)
        self.list_keys = self._single("ListKeys", gateway.list_keys, _ADMIN, _every_bank)
        self.update_key = self._single("UpdateKey", gateway.update_key, _ADMIN, _every_bank)
        self.rotate_key = self._single("RotateKey", gateway.rotate_key, _ADMIN, _every_bank)
        self.delete_key = self._single("DeleteKey", gateway.delete_key, _ADMIN, _every_bank)
        self.export_accounts = self._streamed("ExportAccounts", gateway.export_accounts, _ADMIN, _every_bank)
        self.import_accounts = self._upload("ImportAccounts", gateway.import_accounts, _ADMIN, _every_bank)
        self.list_usage = self._streamed("ListUsage", gateway.list_usage, _READ, _no_bank)

    def require(self, scope: "api.Scope", bank: str) -> None:
        """For work that comes before a call."""
        if key := self._keyring.identify(BEARER.get()):
            _require(key, scope, bank)

    def identify(self) -> api.Key | None:
        """Makes the caller's key the current one. None is the key of a server that has none."""
        KEY.set(key := self._keyring.identify(BEARER.get()))
        if key:
            self._ledger.note_use(key)
            CALLER.set(key.name)
        return key

    async def admit_once(self) -> None:
        """For a request that makes several calls, or none. It counts once towards its key's rate."""
        if key := self.identify():
            self._rates.charge(key, 1)
            _HAS_PAID.set(True)

    def _single(
        self, name: str, call: SingleCall[Sent, Response], scope: "api.Scope", banks_of: BanksOf[Sent]
    ) -> SingleCall[Sent, Response]:
        async def guarded(request: Sent) -> Response:
            with self._identified(name) as key:
                self._admit(key, request, scope, banks_of(request))
                return _redact(key, await call(request))

        return guarded

    def _streamed(
        self, name: str, call: StreamedCall[Sent, Response], scope: "api.Scope", banks_of: BanksOf[Sent]
    ) -> StreamedCall[Sent, Response]:
        async def guarded(request: Sent) -> Stream[Response]:
            with self._identified(name) as key:
                self._admit(key, request, scope, banks_of(request))
                async with contextlib.aclosing(call(request)) as responses:
                    async for response in responses:
                        yield response

        return guarded

    def _upload(
        self, name: str, call: SingleCall[AsyncIterator[Sent], Response], scope: "api.Scope", banks_of: BanksOf[Sent]
    ) -> SingleCall[AsyncIterator[Sent], Response]:
        async def admitted(key: api.Key | None, requests: AsyncIterator[Sent]) -> AsyncIterator[Sent]:
            if (first := await self._next_message(requests)) is None:
                raise InvalidArgument(f"{name} needs at least one message")
            self._admit(key, first, scope, banks_of(first))
            yield first
            while (request := await self._next_message(requests)) is not None:
                _require_same_call(first, request)
                yield request

        async def guarded(requests: AsyncIterator[Sent]) -> Response:
            with self._identified(name) as key:
                return await call(admitted(key, requests))

        return guarded

    async def _next_message(self, requests: AsyncIterator[Sent]) -> Sent | None:
        try:
            async with asyncio.timeout(self._upload_seconds):
                return await anext(requests, None)
        except TimeoutError:
            raise stalled_upload(self._upload_seconds) from None

    @contextlib.contextmanager
    def _identified(self, name: str) -> Iterator[api.Key | None]:
        """Counts and logs the call."""
        with self._monitor.calling(name):
            if key := self.identify():
                monitoring.note(key=key.name)
            yield key

    def _admit(self, key: api.Key | None, request: Message, scope: "api.Scope", banks: Iterable[str]) -> None:
        """Checks the key's scope and rate, confines the request, and makes its caches and sessions that key's own."""
        _salt_caches(self._keyring, request)
        names = [bank or DEFAULT_BANK for bank in banks]
        if len(names) == 1 and re.fullmatch(limits.NAME_PATTERN, names[0]):
            monitoring.note(bank=names[0])
        if key is None:
            return
        for name in names:
            _require(key, scope, name)
        for ask in request.requests if isinstance(request, api.BatchAskRequest) else [request]:
            if isinstance(ask, api.AskRequest) and ask.HasField("remember"):
                _require(key, _WRITE, ask.bank or DEFAULT_BANK)
        self._rates.charge(key, 0 if _HAS_PAID.get() else _cost(request))
        confinement.narrow(request)
        _own_sessions(key, request)


def stalled_upload(seconds: float) -> DeadlineExceeded:
    return DeadlineExceeded(f"the upload has stalled: nothing came for {seconds:g} s")


def _no_bank(_: Message) -> list[str]:
    """Any key will do."""
    return []


def _every_bank(_: Message) -> list[str]:
    return [EVERY_BANK]


def _cost(request: Message) -> int:
    """Towards a key's rate. Progress bars and the web page poll banks and names, and mustn't starve questions."""
    if isinstance(request, api.ListBanksRequest) or _is_a_page_of_names(request):
        return 0
    return len(request.requests) if isinstance(request, api.BatchAskRequest) else 1


def _is_a_page_of_names(request: Message) -> bool:
    """A search among them may read the whole bank, and so isn't one."""
    if not isinstance(request, api.ListDocumentsRequest) or request.passages or not request.origins:
        return False
    is_search = request.filter.fields or request.match or request.files or request.HasField("source")
    return 0 < request.limit <= limits.PAGE_DOCUMENTS and not is_search


def _require(key: api.Key, scope: "api.Scope", bank: str) -> None:
    if not allows(key, scope, bank):
        where = "every bank" if bank == EVERY_BANK else f"the bank {quoted(bank)}"
        what = api.Scope.Name(scope).removeprefix("SCOPE_").lower()
        raise PermissionDenied(f"the key {quoted(key.name)} lacks the {what} scope on {where}")


def _require_same_call(first: Message, later: Message) -> None:
    """Only a stream's first message says where it goes and how. A later one may repeat that, and no more."""
    for field, value in later.ListFields():
        if field.name in ("documents", "data") or (isinstance(value, Message) and not value.ListFields()):
            continue
        said = getattr(first, field.name)
        if isinstance(first, api.PutDocumentsRequest) and field.name == "bank":
            said = said or DEFAULT_BANK
        if value != said:
            raise InvalidArgument(
                f"a later message of the stream has another `{field.name}` than the first; send it in a call of its own"
            )


def _salt_caches(keyring: Keyring, request: Message) -> None:
    for each in request.requests if isinstance(request, api.BatchAskRequest) else [request]:
        if isinstance(each, api.AskRequest | api.GenerateRequest | api.SearchRequest):
            limits.require_short("cache_salt", each.cache_salt, limits.NAME_CHARACTERS)
            each.cache_salt = keyring.cache_salt(BEARER.get(), each.cache_salt)


def _own_sessions(key: api.Key, request: Message) -> None:
    """Gives each key's sessions names of their own."""
    asks = request.requests if isinstance(request, api.BatchAskRequest) else [request]
    for named in (getattr(ask, "session", ask) for ask in asks):
        if isinstance(named, api.Session | api.EvictSessionRequest) and named.id:
            limits.require_short("a session's id", named.id, limits.NAME_CHARACTERS)
            named.id = digest(f"{key.name}/{named.id}".encode()).hex()


def _redact(key: api.Key | None, response: Response) -> Response:
    """Leaves out the banks that the key can't read, and for all but an admin the nodes."""
    if key and isinstance(response, api.ListBanksResponse | api.StatusResponse):
        readable = [bank for bank in response.banks if allows(key, _READ, bank.name)]
        del response.banks[:]
        response.banks.extend(readable)
        if isinstance(response, api.StatusResponse) and not allows(key, _ADMIN, EVERY_BANK):
            del response.nodes[:], response.shards[:], response.warnings[:]
    return response
