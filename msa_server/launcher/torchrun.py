"""A node whose ranks somebody else has started, perhaps on several hosts, with torchrun's variables."""

import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from msa_core.errors import InvalidArgument, Unavailable, describe, quoted

# The others may have a model to download first.
MEETING_SECONDS = 1800


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    # Among the ranks of this host, which decides its device.
    local_rank: int
    local_size: int
    master_host: str
    master_port: int

    @classmethod
    def from_variables(cls, variables: Mapping[str, str], ranks: int) -> "World | None":
        """None if they ask for no other ranks. `ranks` is how many the node's flags make."""

        def number(name: str, default: str = "") -> int:
            text = variables.get(name, default).strip()
            if not text.isdecimal() or len(text) > 9:
                raise InvalidArgument(f"with WORLD_SIZE set, {name} must be a whole number, not {quoted(text)}")
            return int(text)

        if not variables.get("WORLD_SIZE") or (size := number("WORLD_SIZE")) == 1:
            return None
        if size != ranks:
            raise InvalidArgument(f"WORLD_SIZE is {size}, but --tp times --pp is {ranks}")
        if (rank := number("RANK")) >= size:
            raise InvalidArgument(f"RANK must be below WORLD_SIZE, which is {size}, and is {rank}")
        if not variables.get("MASTER_ADDR"):
            raise InvalidArgument("with WORLD_SIZE set, MASTER_ADDR must name the host of rank 0")
        local_rank = number("LOCAL_RANK", "0")
        local_size = max(number("LOCAL_WORLD_SIZE", "1"), local_rank + 1)
        return cls(rank, size, local_rank, local_size, variables["MASTER_ADDR"], number("MASTER_PORT"))

    def own_host(self) -> str:
        """This host's address on the way to rank 0. Nothing is sent to find it."""
        try:
            records = socket.getaddrinfo(self.master_host, self.master_port, type=socket.SOCK_DGRAM)
            family, kind, _, _, address = min(records, key=lambda record: record[0] != socket.AF_INET)
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
        except (OSError, UnicodeError, OverflowError) as error:
            raise Unavailable(f"can't reach MASTER_ADDR, {quoted(self.master_host)}: {describe(error)}") from None

    def open_store(self) -> Any:
        """torchrun's own if it serves one, and else one that rank 0 serves."""
        from torch import distributed

        from msa_core.rpc.server import listen

        stores: Any = distributed
        serving: dict[str, object] = {}
        if self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            listener = listen(
                socket.gethostbyname(self.master_host), self.master_port
            )  # Or it would take every address.
            serving = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.detach()}
        store = stores.TCPStore(
            self.master_host, self.master_port, timeout=timedelta(seconds=MEETING_SECONDS), **serving
        )
        return stores.PrefixStore(f"msa/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
