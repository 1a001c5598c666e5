"""The `nixl` transport: RDMA where there is any, and TCP otherwise.

The receiver names its rows in a Write call, and the sender's agent writes to them. A read would need no call, but over
TCP UCX only emulates one, which is slower, and it aborts the sender's process if the reader dies.

A frozen sender may wake and write at any time. So the receiver has an agent for each sender, and after any call that
didn't succeed it destroys that agent, and with it the only way in.
"""

import asyncio
import contextlib
import os
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
from cachetools import LRUCache
from torch import Tensor

from msa_core.errors import InvalidArgument, Unsupported, describe
from msa_core.proto import node
from msa_core.rpc.peers import Peers
from msa_core.runtime.tasks import to_the_end
from msa_core.transport.interface import Landing, TransportOptions, Unreadable
from msa_core.transport.slabs import Buffer

_POLL_SECONDS = 0.0005
# The longest that an agent's thread sleeps, when no event wakes it.
_IDLE_MICROSECONDS = 100_000
_MOST_SENDERS = 64
# For a first write, which a firewall may swallow. It covers the start of the sender's agent.
_CONTACT_SECONDS = 10.0
_DEFAULTS = {
    "NIXL_LOG_LEVEL": "ERROR",
    "UCX_LOG_FILE": "stderr",
    # UCX's shared memory has names, which outlive a killed process.
    "UCX_TLS": "^sm",
    # A connection that hangs would otherwise stop the event loop.
    "UCX_TCP_CONN_NB": "y",
    # It would patch the C library under running threads. All memory here is registered by hand.
    "UCX_MEM_MMAP_HOOK_MODE": "none",
}


class Agent:
    """Through NIXL's bindings, since its Python class leaves a thread spinning on a core. Errors are `Unreadable`."""

    def __init__(self, loopback: bool, receives: bool) -> None:
        """It takes a second or so."""
        for name, value in (_DEFAULTS | ({"UCX_NET_DEVICES": "lo"} if loopback else {})).items():
            os.environ.setdefault(name, value)
        self._registered: set[int] = set()
        # By name, the metadata of the agents that it writes to.
        self._remotes: dict[str, bytes] = {}
        with _translated():
            from nixl import _bindings

            self._nixl: Any = _bindings
            config = _bindings.nixlAgentConfig()
            config.useProgThread = receives  # A sender's polling drives its writes, and a thread would only contend.
            config.pthrDelay = _IDLE_MICROSECONDS
            config.syncMode = _bindings.NIXL_THREAD_SYNC_STRICT
            self._agent = _bindings.nixlAgent(secrets.token_hex(16), config)
            self._agent.createBackend("UCX", {})

    @property
    def metadata(self) -> bytes:
        with _translated():
            return bytes(self._agent.getLocalMD())

    def register(self, memory: Tensor) -> None:
        if memory.data_ptr() not in self._registered:
            gpu = memory.device.index
            region = (memory.data_ptr(), memory.nbytes, gpu or 0, "")
            with _translated():
                self._agent.registerMem(self._nixl.nixlRegDList(self._kind(gpu), [region]), [])
            self._registered.add(memory.data_ptr())

    async def write(self, buffers: Sequence[Buffer], request: node.WriteRequest) -> None:
        """The sender's side of a Write."""
        targets = numpy.frombuffer(request.targets, "<u8").reshape(-1, 2)
        sources = _cut_like(buffers, targets[:, 1])
        for buffer in buffers:
            buffer.slab.registered = True
            self.register(buffer.slab.bytes)
        with _translated():
            local = self._descriptors(sources, buffers[0].bytes.device.index)
            remote = self._descriptors(targets, request.gpu if request.HasField("gpu") else None)
            name = self._meet(request.agent)
            handle = self._agent.createXferReq(self._nixl.NIXL_WRITE, local, remote, name, "", [])
            status = None
            try:
                status = self._agent.postXferReq(handle, "")
                while status == self._nixl.NIXL_IN_PROG:
                    await asyncio.sleep(_POLL_SECONDS)
                    status = self._agent.getXferStatus(handle)
            finally:
                self._agent.releaseXferReq(handle)
                if status != self._nixl.NIXL_SUCCESS and self._remotes.pop(name, None):  # It is being destroyed.
                    self._agent.invalidateRemoteMD(name)

    def destroy(self) -> None:
        """Closes its connections and withdraws its memory."""
        self._agent = None

    def _meet(self, metadata: bytes) -> str:
        for name, known in self._remotes.items():
            if known == metadata:
                return name
        name = self._agent.loadRemoteMD(metadata).decode()
        self._remotes[name] = metadata
        return str(name)

    def _descriptors(self, extents: numpy.ndarray, gpu: int | None) -> Any:
        devices = numpy.full((len(extents), 1), gpu or 0, numpy.uint64)
        return self._nixl.nixlXferDList(self._kind(gpu), numpy.hstack([extents, devices]))

    def _kind(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG


class Nixl:
    def __init__(self, peers: Peers, options: TransportOptions) -> None:
        self._peers = peers
        self._options = options
        # By the sender's address. One that is pushed out goes when its last transfer has ended.
        self._agents: LRUCache[str, Agent] = LRUCache(_MOST_SENDERS)
        self._starting = asyncio.Lock()

    async def read(self, address: str, landings: Sequence[Landing]) -> None:
        seconds = self._options.seconds if address in self._agents else min(self._options.seconds, _CONTACT_SECONDS)
        agent = self._agents.get(address) or await self._start(address)
        for _, rows in landings:
            agent.register(rows.memory)
        request = node.WriteRequest(
            places=[landing.piece.place for landing in landings],
            agent=agent.metadata,
            targets=b"".join(landing.rows.extents().astype("<u8").tobytes() for landing in landings),
            gpu=landings[0].rows.memory.device.index,
        )
        # Other transfers share the agent, so a cancelled one runs on rather than destroy it.
        await to_the_end(self._have_written(address, agent, request, seconds))

    async def _have_written(self, address: str, agent: Agent, request: node.WriteRequest, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                await self._peers.transfer(address).write(request)
        except BaseException as error:
            agent.destroy()
            if self._agents.get(address) is agent:
                del self._agents[address]
            if isinstance(error, Unsupported):
                raise Unreadable(str(error)) from None
            raise

    async def _start(self, address: str) -> Agent:
        async with self._starting:
            if address not in self._agents:
                self._agents[address] = await asyncio.to_thread(Agent, self._options.loopback, receives=True)
            return self._agents[address]


def _cut_like(buffers: Sequence[Buffer], sizes: numpy.ndarray) -> numpy.ndarray:
    """The buffers as extents of these sizes."""
    lengths = numpy.array([buffer.size for buffer in buffers], numpy.uint64)
    addresses = numpy.array([buffer.bytes.data_ptr() for buffer in buffers], numpy.uint64)
    ends = sizes.cumsum()
    if not len(buffers) or sizes.sum() != lengths.sum() or not numpy.isin(lengths.cumsum(), ends).all():
        raise InvalidArgument("a Write's targets don't fit its places")
    owners = numpy.searchsorted(lengths.cumsum(), ends)
    return numpy.stack([(addresses + lengths)[owners] - (lengths.cumsum()[owners] - ends) - sizes, sizes], 1)


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    """NIXL's errors have no common class."""
    try:
        yield
    except Exception as error:
        raise Unreadable(f"NIXL failed: {describe(error)}") from None
