"""How a node's ranks find each other, and make sure of who they have found."""

import hmac
import os
import secrets
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import permutations
from typing import Any

import torch
from torch import distributed

from msa_core.errors import Unavailable

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Meeting:
    # A torch.distributed store that all ranks share. NCCL goes back to it, so it must last as long as they do.
    store: Any
    rank: int
    size: int
    # This rank's address, as the others reach it.
    host: str
    # Anybody may be able to connect, and to read the store. Only ranks know this.
    secret: str = field(repr=False)

    def proof(self, claim: str) -> bytes:
        """It holds for this meeting only."""
        if self.rank == 0:
            self.store.compare_set("nonce", "", secrets.token_hex())
        return hmac.digest(self.secret.encode(), self.store.get("nonce") + claim.encode(), "sha256")

    def connect(self, name: str, ranks: range, device: torch.device, patience: float) -> Any:
        """A process group of these ranks, each of which makes the same call."""
        backends: Any = distributed  # What it has depends on the build.
        if device.type == "cuda":
            if self.host == LOOPBACK:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            kind = backends.ProcessGroupNCCL
            options = kind.Options()
        else:
            kind = backends.ProcessGroupGloo
            options = kind._Options()
            options._devices = [kind.create_device(hostname=self.host)]
        options._timeout = timedelta(seconds=patience)
        backend = kind(backends.PrefixStore(name, self.store), ranks.index(self.rank), len(ranks), options)
        self._exchange_proofs(backend, name, ranks, device)
        backend.allreduce([torch.zeros(1, device=device)]).wait()  # Its first use connects, so not in a request.
        return backend

    def _exchange_proofs(self, backend: Any, name: str, ranks: range, device: torch.device) -> None:
        """Gloo takes whoever connects first. So each rank proves to each other that it knows the secret."""
        for sender, receiver in permutations(ranks, 2):
            proof = bytearray(self.proof(f"{name}: {sender} to {receiver}"))
            expected = torch.frombuffer(proof, dtype=torch.uint8).to(device)
            if self.rank == sender:
                backend.send([expected], ranks.index(receiver), 0).wait()
            elif self.rank == receiver:
                received = torch.zeros_like(expected)
                backend.recv([received], ranks.index(sender), 0).wait()
                if not torch.equal(received, expected):
                    raise Unavailable(f"another process has connected in the place of rank {sender}")
