"""The ranks of one node.

The first rank is the node's own process, and decides everything. When it `run`s a function, every
rank calls its own of that name: the arguments go as a line of JSON, and their tensors through
torch.distributed. A failure on any rank leaves the others out of step, so it ends the group.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed

from msa_core.distributed.partition import Part
from msa_core.errors import Unavailable, describe
from msa_core.runtime.device import dtype_name

Result = TypeVar("Result")

_TENSOR = "$tensor"


class ByHead(NamedTuple):
    """An argument of which each rank gets its own heads, along the second dimension from the end."""

    tensor: Tensor
    kv_heads: int

    def of(self, part: Part) -> Tensor:
        return self.tensor[..., part.of(self.kv_heads, self.tensor.shape[-2] // self.kv_heads), :]


class Group:
    """By default, one rank alone."""

    def __init__(self, part: Part | None = None, followers: Sequence[Callable[[bytes], object]] = ()) -> None:
        """On the first rank, `followers` send a line to each of the others."""
        self.part = part or Part()
        # Why it has ended, and what is told of that, from any thread.
        self.problem = ""
        self.on_failure: Callable[[], object] = lambda: None
        self._followers = followers
        self._backend: Any = None
        self._device = torch.device("cpu")

    def connect(self, meeting: str, device: torch.device, patience: float) -> None:
        """Waits for the others, who name the same new file. All of them listen on loopback only."""
        backends: Any = distributed  # What it has depends on the build.
        store, place = backends.FileStore(meeting, self.part.degree), (self.part.rank, self.part.degree)
        if device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            torch.cuda.set_device(device)
            kind = backends.ProcessGroupNCCL
            options = kind.Options()
        else:
            kind = backends.ProcessGroupGloo
            options = kind._Options()
            options._devices = [kind.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=patience)
        self._backend, self._device = kind(store, *place, options), device
        self.sum(torch.zeros(1, device=device))  # One may be connected while another still needs the file.

    def fail(self, problem: str) -> None:
        if not self.problem:
            self.problem = problem
            self.on_failure()
            if self._device.type == "cuda":  # Unlike Gloo, NCCL would go on waiting for a rank that is gone.
                self._backend.abort()

    def run(self, function: Callable[..., Result], *arguments: object) -> Result:
        if self.part.degree == 1:
            return function(*(a.tensor if isinstance(a, ByHead) else a for a in arguments))
        try:
            if not self.problem:
                for rank, follower in enumerate(self._followers, 1):
                    self._command(rank, follower, function.__name__, arguments)
                return function(*(a.of(self.part) if isinstance(a, ByHead) else a for a in arguments))
        except Exception as error:
            self.fail(f"a step failed on one of its ranks: {describe(error)[:200]}")
        raise Unavailable(f"the node has failed: {self.problem}")

    def follow(self, lines: Iterable[bytes], functions: Iterable[Callable[..., object]]) -> None:
        """The life of each other rank."""
        by_name = {function.__name__: function for function in functions}
        for line in lines:
            name, arguments = json.loads(line, object_hook=self._receive)
            by_name[name](*arguments)

    def sum(self, tensor: Tensor) -> Tensor:
        """Over the ranks, in place."""
        if self._backend:
            self._backend.allreduce([tensor]).wait()
        return tensor

    def join(self, own: Tensor, kv_heads: int) -> Tensor:
        """The reverse of ByHead: the first rank gets all heads, and the others keep their own."""
        if self.part.rank:
            self._backend.send([own.contiguous()], 0, 0).wait()
            return own
        parts, each = [own], own.shape[-2] // self.part.of(kv_heads).stop
        for rank in range(1, self.part.degree):
            heads = Part(rank, self.part.degree).of(kv_heads, each)
            parts.append(own.new_empty(*own.shape[:-2], heads.stop - heads.start, own.shape[-1]))
            self._backend.recv([parts[-1]], rank, 0).wait()
        return torch.cat(parts, -2)

    def _command(self, rank: int, follower: Callable[[bytes], object], name: str, arguments: Sequence[object]) -> None:
        tensors: list[Tensor] = []

        def announce(tensor: Tensor) -> object:
            tensors.append(tensor)
            return {_TENSOR: [tensor.shape, dtype_name(tensor.dtype), tensor.is_cpu]}

        own = [a.of(Part(rank, self.part.degree)) if isinstance(a, ByHead) else a for a in arguments]
        follower(json.dumps([name, own], default=announce).encode() + b"\n")
        for tensor in tensors:
            self._backend.send([tensor.to(self._device).contiguous()], rank, 0).wait()

    def _receive(self, fields: Mapping[str, Any]) -> object:
        if _TENSOR not in fields:
            return fields
        shape, dtype, on_host = fields[_TENSOR]
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)
        self._backend.recv([tensor], 0, 0).wait()
        return tensor.cpu() if on_host else tensor
