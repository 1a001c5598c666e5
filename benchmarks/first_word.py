"""Time to an answer's first word, on the example notes: of a warm server by stage, and of a cold `msa ask`."""

import argparse
import asyncio
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, aclosing
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.large_bank import ASKED, NOTES
from benchmarks.serving import INT8, serving
from benchmarks.timing import SMOL, report, seconds, side_by_side
from msa_core.proto import api
from msa_server.client.connection import connect

HERE = Path(__file__).parent.parent


async def stages(address: str, question: str) -> dict[str, float]:
    """In milliseconds, with nothing of the prompt cached."""
    request = api.AskRequest(question=question, stopping={"max_tokens": 1}, cache_salt=str(time.time()))
    async with connect(address) as gateway:
        while not (await gateway.status(api.StatusRequest())).ready:
            await asyncio.sleep(0.1)
        await asyncio.sleep(0.3)
        began = time.perf_counter()
        async with aclosing(gateway.ask(request)) as events:
            arrivals = [(event, (time.perf_counter() - began) * 1e3) async for event in events]
    word = next(at for event, at in arrivals if event.HasField("text"))
    cited = next((at for event, at in arrivals if event.HasField("citation")), word)
    return {"search_ms": cited, "prompt_ms": word - cited, "first_word_ms": word}


def warm(model: str, checkouts: dict[str, Path], data: dict[str, Path]) -> None:
    with ExitStack() as stack:
        addresses = {
            name: stack.enter_context(serving(model, INT8, f"--corpus={NOTES}", data=data[name], checkout=path)).address
            for name, path in checkouts.items()
        }
        figures = defaultdict(list)
        for turn, question in enumerate(ASKED * 3):
            for name, address in addresses.items():
                for stage, taken in asyncio.run(stages(address, question)).items():
                    figures[f"{name}_{stage}"] += [taken] * (turn >= len(ASKED))
    report(**{name: median(taken) for name, taken in figures.items()})


def command_seconds(checkout: Path, *arguments: str) -> float:
    command = [sys.executable, "-m", "msa_server", *arguments]
    return seconds(partial(subprocess.run, command, cwd=checkout, check=True, capture_output=True))


def cold(model: str, checkouts: dict[str, Path], data: dict[str, Path]) -> None:
    """A whole process, from a stored bank to one token. The files are in the page cache."""
    contenders = {}
    for name, path in checkouts.items():
        flags = (f"--model={model}", f"--data={data[name]}", INT8, "--dtype=float32", "--max-tokens=1", "--json")
        contenders[f"{name}_cold_ask_s"] = partial(command_seconds, path, "ask", *flags, ASKED[0])
        contenders[f"{name}_help_s"] = partial(command_seconds, path, "--help")
    report(**side_by_side(contenders, 3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--checkout", type=Path, help="another one, whose kernels are built, to measure beside this")
    arguments = parser.parse_args()
    checkouts = {"this": HERE} | ({"other": arguments.checkout} if arguments.checkout else {})
    with tempfile.TemporaryDirectory() as folder:
        data = {name: Path(folder) / name for name in checkouts}
        warm(arguments.model, checkouts, data)
        cold(arguments.model, checkouts, data)


if __name__ == "__main__":
    main()
