"""A synthetic bank of 1M, 10M and 100M tokens on two memory nodes, restarted cold and asked real questions.

The example notes are encoded by the model. The other passages have random keys and terms of the same shape, which
are written straight into the catalog and the shards.
"""

import argparse
import asyncio
import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, median

import psutil

from benchmarks.serving import INT8, serving
from benchmarks.synthetic_bank import grow
from benchmarks.timing import SMOL, report
from examples.demo import QUESTIONS
from msa_core.proto import api
from msa_server.client.connection import connect
from msa_server.launcher.layout import catalog_file

NOTES = Path(__file__).parent.parent / "examples" / "notes"
FLAGS = (INT8, "--memory=2", f"--corpus={NOTES}")
OTHER_QUESTIONS = [
    "How large is the telescope's mirror?",
    "When was the observatory founded?",
    "Who keeps the keys to the dome?",
    "Where did the last eclipse trip go?",
    "Which days is it open to visitors?",
    "What is the road like in winter?",
]
ASKED = [*(question for question, _, _ in QUESTIONS), *OTHER_QUESTIONS]


def forget_pages(data: Path) -> None:
    """As after a reboot."""
    os.sync()
    for path in data.rglob("*.*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def route(address: str) -> tuple[list[set[int]], float]:
    """The router's top 16 for each question, and the median time of a whole search that doesn't rerank."""
    found, times = [], []
    async with connect(address) as gateway:
        for question in ASKED:
            began = time.perf_counter()
            response = await gateway.search(api.SearchRequest(question=question, limit=16, routing={"rerank": False}))
            times.append(time.perf_counter() - began)
            found.append({hit.number for hit in response.hits})
    return found, median(times)


async def exercise(address: str, began: float) -> dict[str, float]:
    async with connect(address) as gateway:
        while not (status := await gateway.status(api.StatusRequest())).ready:
            await asyncio.sleep(0.1)
        ready, routing = time.perf_counter() - began, []
        for question, expected, source in (*QUESTIONS, *((question, "", "") for question in OTHER_QUESTIONS)):
            request = api.AskRequest(question=question, stopping={"max_tokens": 48})
            answer = [event async for event in gateway.ask(request)][-1].answer
            assert not source or answer.citations[0].id == source, (question, expected, answer.citations)
            routing.append(answer.timings.routing_seconds)
    pids = [node.pid for node in status.nodes if node.role == "memory"]
    return {
        "chunks": sum(node.chunks for node in status.nodes),
        "ready_s": ready,
        "routing_s": median(routing),
        "slowest_routing_s": max(routing),
        "resident_gb": sum(map(peak_resident, pids)) / 1e9,
    }


def peak_resident(pid: int) -> int:
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10
    return psutil.Process(pid).memory_info().rss


def measure(data: Path, sizes: list[int], flags: list[str]) -> Iterator[dict[str, float]]:
    if not catalog_file(data).exists():
        with serving(SMOL, *FLAGS, data=data) as server:
            asyncio.run(exercise(server.address, 0))
    for tokens in sizes:
        asyncio.run(grow(data, tokens, shards=2, sidecars=True))
        forget_pages(data)
        began = time.perf_counter()
        with serving(SMOL, *FLAGS, *flags, data=data) as server:
            figures = asyncio.run(exercise(server.address, began))
            exact, figures["scan_search_s"] = asyncio.run(route(server.address))
        with serving(SMOL, *FLAGS, *flags, "--routing-index", data=data) as server:
            asyncio.run(exercise(server.address, began))
            indexed, figures["index_search_s"] = asyncio.run(route(server.address))
        kept = mean(len(best & found) / len(best) for best, found in zip(exact, indexed, strict=True))
        yield {"tokens": tokens, **figures, "top_16_kept": kept}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `msa serve`.")
    parser.add_argument("--millions", type=int, nargs="+", default=[1, 10, 100], help="of tokens, rising")
    parser.add_argument("--data", type=Path, help="keep the bank here")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        for row in measure(arguments.data or Path(folder), [n * 10**6 for n in arguments.millions], flags):
            report(**row)


if __name__ == "__main__":
    main()
