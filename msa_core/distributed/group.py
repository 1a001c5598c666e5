"""The ranks of one node.

The first rank is the node's own process, and decides everything. Before work that needs all ranks it
sends the others a command, as a line of JSON, and each then calls the same method. Tensors travel
through torch.distributed. A failure on any rank leaves the others out of step, so it ends the group.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from msa_core.distributed.commands import line_of
from msa_core.distributed.meeting import Meeting
from msa_core.distributed.mesh import Mesh
from msa_core.errors import Unavailable, describe


class Group:
    def __init__(self, mesh: Mesh, rank: int = 0, followers: Sequence[Callable[[bytes], object]] = ()) -> None:
        """On the first rank, `followers` send a line to each of the others."""
        self.mesh = mesh
        self.rank = rank
        self.leads = rank == 0
        self.size = mesh.size
        self.stage = mesh.stage_of(rank)
        self.partition = mesh.partition_of(rank)
        # On the first rank: where each rank serves its KV, as in a Source.
        self.addresses = [""] * mesh.size
        # On the first rank: is told, from any thread, whatever another reports.
        self.on_report: Callable[[list[Any]], object] = lambda _: None
        # Why it has ended, and what is told of that, from any thread.
        self.problem = ""
        self.on_failure: Callable[[str], object] = lambda _: None
        self._followers = followers
        # Process groups: of all ranks, and of this rank's stage. None where it would have one member.
        self._node: Any = None
        self._stage: Any = None
        self._device = torch.device("cpu")

    def connect(self, meeting: Meeting, device: torch.device, patience: float) -> None:
        """Waits for the others."""
        self._node = meeting.connect("node", range(self.size), device, patience)
        if len(self.mesh.stages) == 1:
            self._stage = self._node
        elif self.mesh.degree > 1:
            self._stage = meeting.connect(f"stage-{self.stage.ranks.start}", self.stage.ranks, device, patience)
        self._device = device

    def fail(self, problem: str) -> None:
        if not self.problem:
            self.problem = problem
            self.on_failure(problem)
            if self._device.type == "cuda":  # Unlike Gloo, NCCL would go on waiting for a rank that is gone.
                for backend in {self._node, self._stage} - {None}:
                    backend.abort()

    @contextlib.contextmanager
    def together(self, *command: object) -> Iterator[None]:
        """On the first rank, has the others do what the block does. `Follower.obey` knows each command."""
        if not self._followers:
            yield
            return
        try:
            if not self.problem:
                line = line_of(command)
                for follower in self._followers:
                    follower(line)
                yield
                return
        except Exception as error:
            self.fail(f"a step failed on one of its ranks: {describe(error)[:200]}")
        raise Unavailable(f"the node has failed: {self.problem}")

    def pipeline(self, hidden: Tensor, layers: range, run: Callable[[Tensor, range], Tensor]) -> Tensor:
        """Takes the first rank's `hidden` through the stages of these layers, and back. The others' only has its shape.

        A stage's ranks `run` its share of the layers.
        """
        holder = 0
        for stage in self.mesh.stages_for(layers):
            self.hand_over(hidden, holder, stage.ranks)
            if self.rank in stage.ranks:
                hidden = run(hidden, stage.layers)
            holder = stage.ranks[0]
        self.hand_over(hidden, holder, range(1))
        return hidden

    def sum(self, tensor: Tensor) -> Tensor:
        """Over the ranks of this stage, in place."""
        if self._stage:
            self._stage.allreduce([tensor]).wait()
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        """That of each rank of this stage, along a new first dimension."""
        stacked = tensor.new_empty(self.mesh.degree, *tensor.shape)
        self._stage.allgather([list(stacked.unbind())], [tensor]).wait()
        return stacked

    def least(self, number: int) -> int:
        """Over all ranks."""
        if not self._node:
            return number
        numbers = torch.zeros(self.size, dtype=torch.int64, device=self._device)
        numbers[self.rank] = number
        self._node.allreduce([numbers]).wait()
        return int(numbers.min())

    def send(self, tensor: Tensor, rank: int) -> None:
        if tensor.numel():
            self._node.send([tensor.to(self._device).contiguous()], rank, 0).wait()

    def receive(self, tensor: Tensor, rank: int) -> Tensor:
        """In place."""
        if tensor.numel():
            self._node.recv([tensor], rank, 0).wait()
        return tensor

    def hand_over(self, hidden: Tensor, holder: int, ranks: range) -> None:
        """Gives these ranks the holder's tensor, in place."""
        for rank in ranks:
            if holder == self.rank != rank:
                self.send(hidden, rank)
            elif rank == self.rank != holder:
                self.receive(hidden, holder)
