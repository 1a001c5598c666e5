import argparse
import asyncio
import json
from pathlib import Path

from benchmarks import chaos
from benchmarks.chaos.faults import EVERY_FAULT
from benchmarks.chaos.run import run

# From the second third of the run to the last, by when caches have filled.
_MOST_GROWTH = 1.03

parser = argparse.ArgumentParser(description=chaos.__doc__)
parser.add_argument("--requests", type=int, default=2000)
parser.add_argument("--kv-transport", dest="transport", default="auto")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--readers", type=int, default=6)
parser.add_argument("--heavy-share", type=float, default=0.3, help="of the reads, those that are whole answers")
parser.add_argument("--calm-seconds", type=float, default=2.0, help="between two faults, on average")
parser.add_argument("--logs", type=Path, help="a folder for the processes' logs")
figures = asyncio.run(run(faults=EVERY_FAULT, **vars(parser.parse_args())))
print(json.dumps({name: round(value, 1) for name, value in figures.items()}))
has_grown = figures["last_third_mb"] > _MOST_GROWTH * figures["second_third_mb"]
raise SystemExit(has_grown or any(figures[name] for name in ("wrong", "failed", "hung")))
