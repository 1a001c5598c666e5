"""Nodes, shards and banks as tables for people."""

import json
import sys
from collections.abc import Iterable

from rich.console import Console
from rich.table import Table

from msa_core.proto import api
from msa_server.cli.output.formats import plural, size
from msa_server.messages import fields
from msa_server.terminal import safe


def print_nodes(nodes: Iterable[api.NodeStatus]) -> None:
    print_table(
        ("node", "address", "pid", "device", "running", "waiting", "holds", "KV by", "state"),
        [
            (n.role, n.address, n.pid, n.device, *_requests(n), _holdings(n), n.kv_transport, n.problem or "healthy")
            for n in nodes
        ],
    )


def print_banks(banks: Iterable[api.BankStatus]) -> None:
    print_table(
        ("bank", "documents", "passages", "passage tokens", "state"),
        [(b.name, b.documents, b.passages, b.settings.passage_tokens or "whole", _state(b)) for b in banks],
    )


def print_shards(shards: Iterable[api.ShardStatus]) -> None:
    print_table(
        ("shard", "chunks", "healthy replicas", "state"),
        [(s.shard, f"{s.chunks:,}", s.healthy_replicas, fields(s)["state"]) for s in shards],
    )


def print_stats(stats: api.GetCacheStatsResponse) -> None:
    def shown(name: str, value: float) -> str:
        return f"{value:.1%}" if name.endswith("rate") else size(int(value)) if name.endswith("bytes") else f"{value:,}"

    prefill, decode = fields(stats.prefill), fields(stats.decode)
    print_table(
        ("", "prefill", "decode"),
        [(name.replace("_", " "), shown(name, prefill[name]), shown(name, decode[name])) for name in prefill],
    )


def print_keys(keys: Iterable[api.Key]) -> None:
    def row(key: api.Key) -> tuple[object, ...]:
        values = fields(key)
        grants = " ".join(f"{grant['scope']}:{grant['bank']}" for grant in values["grants"])
        grants += f" within {json.dumps(values['filter'])}" if values["filter"] else ""
        tokens = f"{key.tokens_used:,}" + (f" of {key.token_quota:,}" if key.token_quota else "")
        stored = f"{key.bytes_stored:,}" + (f" of {key.storage_quota:,}" if key.storage_quota else "")
        period = "this month" if key.quota_period == api.PERIOD_MONTH else "today"
        times = (values["expires"] or "never", values["last_used"] or "never")
        return key.name, grants, key.rate or "no limit", f"{tokens} {period}", stored, *times

    headers = ("key", "grants", "requests a second", "tokens", "bytes stored", "expires", "last used")
    print_table(headers, list(map(row, keys)))


def print_usage(rows: Iterable[api.DailyUsage]) -> None:
    print_table(
        ("day", "key", "bank", "requests", "prompt tokens", "completion tokens"),
        [(r.day, r.key, r.bank, f"{r.requests:,}", f"{r.prompt_tokens:,}", f"{r.completion_tokens:,}") for r in rows],
    )


def print_models(models: api.Models) -> None:
    if not models.next:
        print(f"{safe(models.current)} serves, and no change is under way")
        return
    states = ("being retired" if models.retiring else "current", models.problem or "next")
    shares = (1 - models.share, models.share)
    rows = zip((models.current, models.next), (f"{share:.1%}" for share in shares), states, strict=True)
    print_table(("model", "traffic", "state"), list(rows))
    if models.banks:
        print()
        print_table(
            ("bank", "traffic to the next", "state"),
            [(b.name, f"{b.share:.1%}", b.problem or ("ready" if b.ready else "being encoded")) for b in models.banks],
        )


def _requests(node: api.NodeStatus) -> tuple[object, object]:
    return (node.requests_running, node.requests_waiting) if node.HasField("stats") else ("", "")


def _holdings(node: api.NodeStatus) -> str:
    if node.role == "prefill":
        return f"{size(node.stats.cache_bytes)} cached"
    if node.role == "memory":
        return f"shard {node.shard}, {node.chunks:,} chunks"
    return f"{node.kv_blocks_in_use:,} of {node.kv_blocks_total:,} blocks" if node.role == "decode" else ""


def _state(bank: api.BankStatus) -> str:
    if bank.problem:
        return bank.problem
    if (work := bank.progress).stage:
        return f"{work.stage}, {work.done_tokens / max(1, work.total_tokens):.0%}"
    if bank.needs_reindex:
        return f"needs reindexing; {bank.model} encoded it"
    if bank.lagging_replicas:
        return f"ready; {plural(bank.lagging_replicas, 'replica')} catching up"
    return f"{bank.failed_passages:,} passages failed" if bank.failed_passages else "ready"


def print_table(headers: tuple[str, ...], rows: list[tuple[object, ...]]) -> None:
    table = Table(*headers, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(safe(str(cell)) for cell in row))
    for column in table.columns:
        column.overflow = "fold"
    # In a pipe or a log, a row stays on one line.
    Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 10_000).print(table)
