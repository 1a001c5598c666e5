"""The ranks of one node.

The first rank is the node's own process, and decides everything. Before work that needs all ranks it
sends the others a command, as a line of JSON, and each then calls the same method. Tensors travel
through torch.distributed. A failure on any rank leaves the others out of step, so it ends the group.
"""

import base64
import contextlib
import hmac
import json
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from itertools import permutations
from typing import Any

import numpy
import torch
from torch import Tensor, distributed

from msa_core.distributed.partition import Partition
from msa_core.errors import Unavailable, describe


class Group:
    """By default, one rank alone."""

    def __init__(self, partition: Partition | None = None, followers: Sequence[Callable[[bytes], object]] = ()) -> None:
        """On the first rank, `followers` send a line to each of the others."""
        self.partition = partition or Partition()
        self.leads = self.partition.rank == 0
        self.size = self.partition.degree
        # Why it has ended, and what is told of that, from any thread.
        self.problem = ""
        self.on_failure: Callable[[str], object] = lambda _: None
        self._followers = followers
        self._backend: Any = None
        self._device = torch.device("cpu")

    def connect(self, meeting: str, device: torch.device, patience: float) -> None:
        """Waits for the others, who name the same new file. All of them listen on loopback only.

        The file must last as long as the group: NCCL goes back to it when two ranks first exchange tensors.
        """
        backends: Any = distributed  # What it has depends on the build.
        store = backends.FileStore(meeting, self.size)
        if device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            kind = backends.ProcessGroupNCCL
            options = kind.Options()
        else:
            kind = backends.ProcessGroupGloo
            options = kind._Options()
            options._devices = [kind.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=patience)
        self._backend = kind(store, self.partition.rank, self.size, options)
        self._device = device
        if device.type == "cpu":  # NCCL's own handshake has a random number from the file.
            self._require_own_ranks(store)
        # Each kind of exchange sets up its connections at first use, which shouldn't be in a request.
        probe = self.sum(torch.zeros(1, 1, device=device))
        self.scatter_heads(self.gather_heads(probe, self.size), probe, self.size)

    def _require_own_ranks(self, store: Any) -> None:
        """Gloo takes whoever connects first. So each rank proves to each other that it can read the meeting's file."""
        own = self.partition.rank
        if self.leads:
            store.set("secret", secrets.token_hex())
        secret = store.get("secret")

        def proof(sender: int, receiver: int) -> Tensor:
            digest = hmac.digest(secret, f"{sender} to {receiver}".encode(), "sha256")
            return torch.frombuffer(bytearray(digest), dtype=torch.uint8)

        for sender, receiver in permutations(range(self.size), 2):
            expected = proof(sender, receiver)
            if own == sender:
                self._backend.send([expected], receiver, 0).wait()
            elif own == receiver:
                self._backend.recv([received := torch.zeros_like(expected)], sender, 0).wait()
                if not torch.equal(received, expected):
                    raise Unavailable(f"another process has connected in the place of rank {sender}")

    def fail(self, problem: str) -> None:
        if not self.problem:
            self.problem = problem
            self.on_failure(problem)
            if self._device.type == "cuda":  # Unlike Gloo, NCCL would go on waiting for a rank that is gone.
                self._backend.abort()

    @contextlib.contextmanager
    def together(self, *command: object) -> Iterator[None]:
        """On the first rank, has the others do what the block does. `Follower.obey` knows each command."""
        if not self._followers:
            yield
            return
        try:
            if not self.problem:
                line = json.dumps(command, default=_encode_array).encode() + b"\n"
                for follower in self._followers:
                    follower(line)
                yield
                return
        except Exception as error:
            self.fail(f"a step failed on one of its ranks: {describe(error)[:200]}")
        raise Unavailable(f"the node has failed: {self.problem}")

    def sum(self, tensor: Tensor) -> Tensor:
        """Over the ranks, in place."""
        if self._backend:
            self._backend.allreduce([tensor]).wait()
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """The first rank's, in place."""
        if self._backend:
            self._backend.broadcast([tensor]).wait()
        return tensor

    def gather_heads(self, own: Tensor, kv_heads: int) -> Tensor:
        """The first rank gets all heads, which are the second dimension from the end. The others keep their own."""
        if not self._backend:
            return own
        if not self.leads:
            self._backend.send([own.contiguous()], 0, 0).wait()
            return own
        per_kv_head = own.shape[-2] // self.partition.of(kv_heads).stop
        parts = [own]
        for rank in range(1, self.size):
            heads = Partition(rank, self.size).of(kv_heads, per_kv_head)
            parts.append(own.new_empty(*own.shape[:-2], heads.stop - heads.start, own.shape[-1]))
            self._backend.recv([parts[-1]], rank, 0).wait()
        return torch.cat(parts, -2)

    def scatter_heads(self, whole: Tensor | None, own: Tensor, kv_heads: int) -> Tensor:
        """The reverse: fills each rank's `own` from the first rank's `whole`."""
        if not self.leads:
            self._backend.recv([own], 0, 0).wait()
            return own
        assert whole is not None
        for rank in range(1, self.size):
            heads = whole[..., Partition(rank, self.size).of(kv_heads), :]
            self._backend.send([heads.contiguous().to(self._device)], rank, 0).wait()
        return own.copy_(whole[..., self.partition.of(kv_heads), :])


def read_command(line: bytes) -> list[Any]:
    command: list[Any] = json.loads(line, object_hook=_decode_array)
    return command


def _encode_array(array: numpy.ndarray) -> object:
    return {"shape": array.shape, "int32": base64.b64encode(array.astype(numpy.int32).tobytes()).decode()}


def _decode_array(fields: dict[str, Any]) -> numpy.ndarray:
    return numpy.frombuffer(bytearray(base64.b64decode(fields["int32"])), numpy.int32).reshape(fields["shape"])
