"""Time per document and the gateway's memory as one bank grows, on synthetic documents and the tiny checkpoint."""

import argparse
import asyncio
import time

import psutil

from benchmarks.serving import TINY, Served, serving
from benchmarks.synthetic import documents
from benchmarks.timing import report
from msa_core.proto import api
from msa_core.runtime.tasks import stream_of
from msa_server.client.connection import connect
from msa_server.client.uploading import put_requests

STEP, STEPS, WORDS = 10_000, 10, 12


async def grow(server: Served) -> None:
    process, rows = psutil.Process(server.pid), []
    async with connect(server.address) as gateway:
        for step in range(STEPS):
            began = time.perf_counter()
            await gateway.put_documents(stream_of(put_requests("", documents(STEP, WORDS, step * STEP))))
            rows.append(((time.perf_counter() - began) / STEP * 1e3, process.memory_info().rss / 1e6))
            [bank] = (await gateway.list_banks(api.ListBanksRequest())).banks
            assert bank.documents == (step + 1) * STEP and not bank.pending_passages
            report(documents=bank.documents, ms_per_document=rows[-1][0], gateway_mb=rows[-1][1])
    report(time_ratio=rows[-1][0] / rows[0][0], memory_ratio=rows[-1][1] / rows[0][1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--catalog", help="the URL of an empty PostgreSQL database; default: SQLite")
    catalog = [f"--catalog={url}"] if (url := parser.parse_args().catalog) else []
    with serving(str(TINY), "--memory=2", *catalog) as server:
        asyncio.run(grow(server))


if __name__ == "__main__":
    main()
