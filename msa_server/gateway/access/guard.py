"""The public API behind its keys, with each call counted."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any, cast

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from msa_core.errors import InvalidArgument, PermissionDenied, quoted
from msa_core.kv.keys import digest
from msa_core.proto import api
from msa_core.rpc.server import BEARER
from msa_core.rpc.services import Stream, python_name
from msa_server import limits
from msa_server.gateway.access.keyring import Keyring
from msa_server.gateway.catalog.keys import EVERY_BANK, allows
from msa_server.gateway.monitoring import Monitor
from msa_server.services import DEFAULT_BANK, Api

_READ, _WRITE, _ADMIN = api.SCOPE_READ, api.SCOPE_WRITE, api.SCOPE_ADMIN

# For each call, the scope that it needs and the banks that it needs it on. With no banks, any key will do.
_RULES: dict[str, tuple["api.Scope", Callable[[Any], Iterable[str]]]] = {
    **dict.fromkeys(("Ask", "Search", "GetDocument", "ListDocuments"), (_READ, lambda r: [r.bank])),
    "BatchAsk": (_READ, lambda r: {ask.bank for ask in r.requests}),
    "Generate": (_READ, lambda r: [r.memory.bank] if r.HasField("memory") else []),
    **dict.fromkeys(("ListBanks", "Status", "EvictSession"), (_READ, lambda _: [])),
    **dict.fromkeys(("PutDocuments", "DeleteDocuments"), (_WRITE, lambda r: [r.bank])),
    "CreateBank": (_WRITE, lambda r: [r.name]),
    **dict.fromkeys(("DeleteBank", "CompactBank", "ReindexBank", "SnapshotBank"), (_ADMIN, lambda r: [r.name])),
    **dict.fromkeys(("AdaptBank", "ExportRouter", "ImportRouter"), (_ADMIN, lambda r: [r.name])),
    "RestoreBank": (_ADMIN, lambda r: [r.name or EVERY_BANK]),  # The snapshot could name any.
    **dict.fromkeys(
        ("AddShard", "DrainShard", "GetCacheStats", "ResetCache", "CreateKey", "ListKeys", "DeleteKey"),
        (_ADMIN, lambda _: [EVERY_BANK]),
    ),
}


class Guard:
    """Has each of the API's calls. The caller's secret comes from `BEARER`."""

    def __init__(self, gateway: Api, keyring: Keyring, monitor: Monitor) -> None:
        self.api = cast(Api, self)
        self._keyring = keyring
        self._monitor = monitor
        for service in api.DESCRIPTOR.services_by_name.values():
            for method in service.methods:
                setattr(self, python_name(method), self._guarded(method, getattr(gateway, python_name(method))))

    def require(self, scope: "api.Scope", bank: str) -> None:
        """For work that comes before a call."""
        if key := self._keyring.identify(BEARER.get()):
            _require(key, scope, bank)

    def _guarded(self, method: MethodDescriptor, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
        scope, banks_of = _RULES[method.name]

        def admit(key: api.Key | None, request: Any) -> Any:
            _salt_caches(self._keyring, request)
            if key is None:
                return request
            for name in banks_of(request):
                _require(key, scope, name or DEFAULT_BANK)
            # Progress bars poll ListBanks, and mustn't starve the call that they show.
            self._keyring.charge(
                key, len(request.requests) if method.name == "BatchAsk" else method.name != "ListBanks"
            )
            _own_sessions(key, request)
            return request

        async def admit_stream(key: api.Key | None, requests: AsyncIterator[Any]) -> AsyncIterator[Any]:
            if (first := await anext(requests, None)) is None:
                raise InvalidArgument(f"{method.name} needs at least one message")
            yield admit(key, first)
            async for request in requests:
                _require_same_call(first, request)
                yield request

        @contextlib.contextmanager
        def identified() -> Iterator[api.Key | None]:
            with self._monitor.calling(method.name) as fields:
                if key := self._keyring.identify(BEARER.get()):
                    fields["key"] = key.name
                yield key

        async def single(request: Any) -> Any:
            with identified() as key:
                admitted = admit_stream(key, request) if method.client_streaming else admit(key, request)
                return _redact(key, await call(admitted))

        async def streamed(request: Any) -> Stream[Any]:
            with identified() as key:
                async with contextlib.aclosing(call(admit(key, request))) as responses:
                    async for response in responses:
                        yield response

        return streamed if method.server_streaming else single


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
        if isinstance(first, api.PutDocumentsRequest | api.ImportRouterRequest) and field.name in ("bank", "name"):
            said = said or DEFAULT_BANK
        if value != said:
            raise InvalidArgument(
                f"a later message of the stream has another `{field.name}` than the first; send it in a call of its own"
            )


def _salt_caches(keyring: Keyring, request: Any) -> None:
    for each in request.requests if isinstance(request, api.BatchAskRequest) else [request]:
        if isinstance(each, api.AskRequest | api.GenerateRequest | api.SearchRequest):
            limits.require_short("cache_salt", each.cache_salt, limits.NAME_CHARACTERS)
            each.cache_salt = keyring.cache_salt(BEARER.get(), each.cache_salt)


def _own_sessions(key: api.Key, request: Any) -> None:
    """Gives each key's sessions names of their own."""
    asks = request.requests if isinstance(request, api.BatchAskRequest) else [request]
    for named in (getattr(ask, "session", ask) for ask in asks):
        if isinstance(named, api.Session | api.EvictSessionRequest) and named.id:
            limits.require_short("a session's id", named.id, limits.NAME_CHARACTERS)
            named.id = digest(f"{key.name}/{named.id}".encode()).hex()


def _redact(key: api.Key | None, response: Any) -> Any:
    """Leaves out the banks that the key can't read, and for all but an admin the nodes."""
    if key and isinstance(response, api.ListBanksResponse | api.StatusResponse):
        readable = [bank for bank in response.banks if allows(key, _READ, bank.name)]
        del response.banks[:]
        response.banks.extend(readable)
        if isinstance(response, api.StatusResponse) and not allows(key, _ADMIN, EVERY_BANK):
            del response.nodes[:], response.shards[:], response.warnings[:]
    return response
