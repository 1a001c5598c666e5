"""One rank of the collective check, as a program: MEETING_FILE RANK RANKS DEVICE. It fails by its exit status."""

import sys

import torch
from torch import distributed

from msa_core.errors import describe

# Large enough to take the path that a prefill's activations take.
_ELEMENTS = 1 << 20


def exchange(meeting: str, rank: int, ranks: int, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, f"file://{meeting}", rank=rank, world_size=ranks)
    values = torch.full((_ELEMENTS,), rank + 1.0, device=device)
    distributed.all_reduce(values)
    _require_all(values, ranks * (ranks + 1) / 2, "the sum")
    if rank:
        distributed.send(values.fill_(-rank), 0)
    else:
        for sender in range(1, ranks):
            distributed.recv(values, sender)
            _require_all(values, -sender, f"what rank {sender} sent")
    # No rank may leave while its tensor is still on the way.
    distributed.all_reduce(values.fill_(1))
    _require_all(values, ranks, "the last sum")
    distributed.destroy_process_group()


def _require_all(values: torch.Tensor, expected: float, what: str) -> None:
    if not bool((values == expected).all()):
        raise ValueError(f"{what} arrived damaged")


def main() -> None:
    meeting, rank, ranks, device = sys.argv[1:]
    try:
        exchange(meeting, int(rank), int(ranks), torch.device(device))
    except Exception as error:
        sys.exit(describe(error))


if __name__ == "__main__":
    main()
