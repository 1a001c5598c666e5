"""The client for code that isn't asynchronous."""

import atexit
import concurrent.futures.thread  # noqa: F401  Its exit hook must be older than ours, to run after it.
import functools
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from msa_server.client import loop
from msa_server.client.asynchronous import AsyncClient

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _constructor(make: Callable[Arguments, AsyncClient]) -> Callable[Concatenate["Client", Arguments], None]:
    def __init__(self: "Client", /, *arguments: Arguments.args, **options: Arguments.kwargs) -> None:
        self._adopt(make(*arguments, **options))

    return functools.update_wrapper(__init__, AsyncClient.__init__)


def _factory(make: Callable[Arguments, AsyncClient]) -> Callable[Arguments, "Client"]:
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> "Client":
        client: Client = object.__new__(Client)
        client._adopt(make(*arguments, **options))
        return client

    return functools.update_wrapper(call, make)


def _waiting(
    method: Callable[Concatenate[AsyncClient, Arguments], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate["Client", Arguments], Result]:
    def call(self: "Client", /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        return loop.run(method(self._client, *arguments, **options))

    return functools.update_wrapper(call, method)


def _iterating(
    method: Callable[Concatenate[AsyncClient, Arguments], AsyncGenerator[Result, None]],
) -> Callable[Concatenate["Client", Arguments], Generator[Result, None, None]]:
    def call(
        self: "Client", /, *arguments: Arguments.args, **options: Arguments.kwargs
    ) -> Generator[Result, None, None]:
        yield from loop.iterate(method(self._client, *arguments, **options))

    return functools.update_wrapper(call, method)


class Client:
    """AsyncClient's calls, each waited for. Threads may share one. It closes when it is dropped, or at exit."""

    __init__ = _constructor(AsyncClient)
    embedded = staticmethod(_factory(AsyncClient.embedded))
    ask = _waiting(AsyncClient.ask)
    stream = _iterating(AsyncClient.stream)
    batch = _waiting(AsyncClient.batch)
    search = _waiting(AsyncClient.search)
    add = _waiting(AsyncClient.add)
    add_files = _waiting(AsyncClient.add_files)
    remember = _waiting(AsyncClient.remember)
    forget = _waiting(AsyncClient.forget)
    get = _waiting(AsyncClient.get)
    documents = _iterating(AsyncClient.documents)
    delete = _waiting(AsyncClient.delete)
    create_bank = _waiting(AsyncClient.create_bank)
    banks = _waiting(AsyncClient.banks)
    delete_bank = _waiting(AsyncClient.delete_bank)
    status = _waiting(AsyncClient.status)
    usage = _waiting(AsyncClient.usage)
    close = _waiting(AsyncClient.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _adopt(self, client: AsyncClient) -> None:
        self._client = loop.run(client.__aenter__())
        _clients[self] = os.getpid()
        weakref.finalize(self, lambda: loop.start(client.close())).atexit = False


# With the process that opened each. A forked child can't close its parent's.
_clients: "weakref.WeakKeyDictionary[Client, int]" = weakref.WeakKeyDictionary()


def _close_all() -> None:
    for client, process in list(_clients.items()):
        if process == os.getpid():
            client.close()


# An embedded cluster needs its threads to close, and by `atexit` they take no more work.
getattr(threading, "_register_atexit", atexit.register)(_close_all)
