"""A TCP relay in front of a node, which can spoil the connections that one process has to it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from enum import StrEnum

import psutil

_DELAY_SECONDS = 0.1


class Damage(StrEnum):
    # Nothing gets through until it is mended, and then all that was sent does, as TCP would have it.
    CUT = "cut"
    CUT_TO = "cut towards the node"
    CUT_FROM = "cut from the node"
    DELAY = "delay"
    # The connections that exist never carry another byte, and nobody is told. New ones work.
    SILENCE = "silence"
    RESET = "reset"


@dataclass(eq=False)
class _Connection:
    # The caller's own port.
    port: int
    ends: list[asyncio.StreamWriter]
    damage: Damage | None = None
    mended: asyncio.Event = field(default_factory=asyncio.Event)


class Relay:
    def __init__(self, node_port: int) -> None:
        self.address = ""
        self._node_port = node_port
        self._connections: set[_Connection] = set()
        # While it lasts: the caller's process, and what its new connections meet.
        self._spoiling: tuple[int, Damage] | None = None

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield
        finally:
            server.close()
            for connection in self._connections:
                _reset(connection)

    async def spoil(self, pid: int, damage: Damage, seconds: float) -> None:
        ports = _ports_of(pid)
        struck = [connection for connection in self._connections if connection.port in ports]
        for connection in struck:
            _strike(connection, damage)
        self._spoiling = None if damage in (Damage.SILENCE, Damage.RESET) else (pid, damage)
        try:
            await asyncio.sleep(seconds)
        finally:
            self._spoiling = None
            for connection in self._connections:
                if connection.damage is not Damage.SILENCE:
                    connection.damage = None
                    connection.mended.set()

    async def _relay(self, from_caller: asyncio.StreamReader, to_caller: asyncio.StreamWriter) -> None:
        try:
            from_node, to_node = await asyncio.open_connection("127.0.0.1", self._node_port)
        except OSError:
            to_caller.transport.abort()
            return
        connection = _Connection(to_caller.get_extra_info("peername")[1], [to_caller, to_node])
        self._connections.add(connection)
        if self._spoiling and connection.port in _ports_of(self._spoiling[0]):
            _strike(connection, self._spoiling[1])
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(
                _pump(connection, from_caller, to_node, Damage.CUT_TO),
                _pump(connection, from_node, to_caller, Damage.CUT_FROM),
            )
        _reset(connection)
        self._connections.remove(connection)


async def _pump(
    connection: _Connection, source: asyncio.StreamReader, sink: asyncio.StreamWriter, own_cut: Damage
) -> None:
    with contextlib.suppress(OSError):
        while True:
            data = await source.read(1 << 18)
            if connection.damage in (Damage.CUT, own_cut):
                await connection.mended.wait()
            elif connection.damage is Damage.DELAY:
                await asyncio.sleep(_DELAY_SECONDS)
            if not data:
                break
            if connection.damage is not Damage.SILENCE:
                sink.write(data)
                await sink.drain()
    if connection.damage is not Damage.SILENCE:
        sink.close()


def _strike(connection: _Connection, damage: Damage) -> None:
    if damage is Damage.RESET:
        _reset(connection)
    elif connection.damage is not Damage.SILENCE:
        connection.damage = damage
        connection.mended.clear()


def _reset(connection: _Connection) -> None:
    for end in connection.ends:
        end.transport.abort()


def _ports_of(pid: int) -> set[int]:
    return {each.laddr.port for each in psutil.Process(pid).net_connections("tcp")}
