"""Inter-token latency with a core each for prefill and decode, against one process on both cores.

Half the requests have long prompts, and half long answers. Both are measured by `msa bench`, on one trace.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.serving import serving
from benchmarks.timing import SMOL

MSA = [sys.executable, "-m", "msa_server"]
MIX = ({"input_length": 768, "output_length": 8}, {"input_length": 32, "output_length": 96})
OBJECTIVES = "ttft:15000 tpot:250"
KEYS = ("request_goodput", "median_itl_ms", "p99_itl_ms", "median_ttft_ms", "p99_ttft_ms", "failed")


@contextlib.contextmanager
def disaggregated(cores: list[int]) -> Iterator[str]:
    """The gateway, the idle memory node and the harness run wherever there is room."""
    with tempfile.TemporaryDirectory() as data, contextlib.ExitStack() as stack:

        def start(core: int | None, *arguments: str) -> str:
            pinned = [] if core is None else ["taskset", "--cpu-list", str(core)]
            command = [*pinned, *MSA, *arguments, "--grpc-port=0"]
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
            stack.callback(process.terminate)
            assert process.stderr
            return next(line.split()[-1] for line in process.stderr if line.startswith("Serving gRPC"))

        model = (f"--model={SMOL}", "--device=cpu", "--dtype=float32", "--threads=1")
        nodes = [start(core, "node", role, *model) for core, role in zip(cores, ("prefill", "decode"), strict=True)]
        nodes.append(start(None, "node", "memory", f"--data={data}", "--device=cpu"))
        yield start(None, "gateway", model[0], f"--data={data}", f"--nodes={','.join(nodes)}", "--no-http")


def measure(label: str, address: str, trace: Path, results: Path) -> None:
    flags = [f"--server={address}", f"--trace={trace}", "--no-memory", f"--goodput={OBJECTIVES}", f"--label={label}"]
    subprocess.run(
        [*MSA, "bench", *flags, f"--result-filename={results / label}.json"], check=True, capture_output=True
    )
    result = json.loads((results / f"{label}.json").read_text())
    print(json.dumps({"server": label} | {key: round(result[key], 3) for key in KEYS}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=24)
    parser.add_argument("--rate", type=float, default=0.2)
    parser.add_argument("--budgets", type=int, nargs="*", default=[32, 48, 64, 256], help="the embedded --step-tokens")
    parser.add_argument("--results", type=Path, help="a folder for the runs, to give to `msa bench-report`")
    arguments, chance, at = parser.parse_args(), random.Random(0), 0.0
    os.sched_setaffinity(0, cores := sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as folder:
        trace, results = Path(folder, "trace.json"), arguments.results or Path(folder)
        times = [at := at + 1000 * chance.expovariate(arguments.rate) for _ in range(arguments.requests)]
        trace.write_text(json.dumps([{"timestamp": at} | MIX[index % 2] for index, at in enumerate(times)]))
        with disaggregated(cores) as address:
            measure("disaggregated", address, trace, results)
        for budget in arguments.budgets:
            with serving(SMOL, "--threads=2", f"--step-tokens={budget}") as server:
                measure(f"embedded-{budget}", server.address, trace, results)


if __name__ == "__main__":
    main()
