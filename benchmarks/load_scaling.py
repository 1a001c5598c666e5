"""One bank's load on one prefill node and on eight, whose encoding is simulated at a fixed speed.

All else is real: the gateway, the catalog, gRPC, the nodes' services and the shards' files. Documents are synthetic.
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

from benchmarks.synthetic import documents
from benchmarks.timing import report
from tests.support.cluster import put, start_cluster
from tests.support.encoding import simulate_encoding


async def tokens_per_second(nodes: int, speed: int, seconds: int) -> float:
    with tempfile.TemporaryDirectory() as data:
        async with start_cluster(Path(data), shards=2, prefill=nodes, kv_tokens=1024) as cluster:
            tokens = [simulate_encoding(node, speed) for node in cluster.prefill]
            texts = [document.text for document in documents(nodes * speed * seconds // 800, 200)]
            began = time.perf_counter()
            await put(cluster.api, texts)
            return sum(map(sum, tokens)) / (time.perf_counter() - began)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speed", type=int, default=5000, help="a node's tokens a second")
    parser.add_argument("--seconds", type=int, default=30, help="roughly what each load would take at best")
    arguments = parser.parse_args()
    one, eight = [await tokens_per_second(nodes, arguments.speed, arguments.seconds) for nodes in (1, 8)]
    report(one_node=one, eight_nodes=eight, ratio=eight / one)


if __name__ == "__main__":
    asyncio.run(main())
