"""`msa status`."""

import asyncio
from dataclasses import replace

from rich.console import Console
from rich.table import Table

from msa_core.errors import Unavailable
from msa_core.proto import api
from msa_server.cli.options import Json, Target
from msa_server.cli.output import fields, print_json, safe
from msa_server.cli.target import open_target
from msa_server.services import DEFAULT_PORT

_TIMEOUT_SECONDS = 15


async def status(*, as_json: Json = False, target: Target) -> None:
    """Show the nodes and the banks. With no flags, of the server on this machine's default port."""
    local = target.local
    if not (target.server or local.model.model or local.data or local.corpus):
        target = replace(target, server=f"127.0.0.1:{DEFAULT_PORT}")
    async with open_target(target) as gateway:
        try:
            response = await asyncio.wait_for(gateway.status(api.StatusRequest()), _TIMEOUT_SECONDS)
        except TimeoutError:
            raise Unavailable(f"{target.server} didn't answer in {_TIMEOUT_SECONDS} s; it may be starting") from None
    if as_json:
        print_json(fields(response))
        return

    print(f"{safe(response.model)}: {'ready' if response.ready else 'not ready'}\n")
    _print_table(
        ("node", "address", "pid", "device", "holds", "state"),
        [(n.role, n.address, n.pid, n.device, _holdings(n), n.problem or "healthy") for n in response.nodes],
    )
    if response.banks:
        print()
        _print_table(
            ("bank", "documents", "passages", "state"),
            [(bank.name, bank.documents, bank.passages, _state(bank)) for bank in response.banks],
        )


def _holdings(node: api.NodeStatus) -> str:
    if node.role == "memory":
        return f"shard {node.shard}, {node.chunks:,} chunks"
    return f"{node.kv_blocks_in_use:,} of {node.kv_blocks_total:,} blocks" if node.role == "decode" else ""


def _state(bank: api.BankStatus) -> str:
    if bank.problem:
        return bank.problem
    if (work := bank.progress).stage:
        return f"{work.stage}, {work.done_tokens / max(1, work.total_tokens):.0%}"
    return f"{bank.failed_passages:,} passages failed" if bank.failed_passages else "ready"


def _print_table(headers: tuple[str, ...], rows: list[tuple[object, ...]]) -> None:
    table = Table(*headers, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(safe(str(cell)) for cell in row))
    Console(markup=False, highlight=False, emoji=False).print(table)
