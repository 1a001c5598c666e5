"""Runs the parts within eight minutes, and prints one JSON object. It exits with 1 if any part failed."""

import argparse
import json
import sys
import time

import torch

import benchmarks.device
from benchmarks.device.limits import shares
from benchmarks.device.parts import PartFailed, run_part
from benchmarks.device.workload import ON_GPU, Figures

_TOTAL_SECONDS = 460
# The most that one part may take of them. The first to need the checkpoint writes it, and compiles the kernels.
_PART_SECONDS = 200
_DEVICE_PARTS = ("card", "decode", "prefill", "routing", "baseline", "question")
_COUNTING_PARTS = ("decode_counts", "routing_counts")
_STAND_IN_NOTE = "No GPU was found. The parts ran small on a stand-in device, which proves nothing about speed."


def run(parts: list[str], on_stand_in: bool) -> Figures:
    deadline = time.monotonic() + _TOTAL_SECONDS
    figures: Figures = {"stand_in": on_stand_in}
    if on_stand_in:
        figures["note"] = _STAND_IN_NOTE
    part_seconds = {}
    errors = {}
    for name in parts:
        print(f"Measuring {name}", file=sys.stderr)
        began = time.monotonic()
        try:
            measured = run_part(name, on_stand_in, max(0, min(_PART_SECONDS, deadline - began)))
        except PartFailed as error:
            errors[name] = str(error)
        else:
            if not (on_stand_in and name in _DEVICE_PARTS):
                figures |= measured
        part_seconds[name] = round(time.monotonic() - began)
    return figures | shares(figures, ON_GPU) | {"part_seconds": part_seconds, "errors": errors}


def _rounded(value: object) -> object:
    if isinstance(value, dict):
        return {name: _rounded(each) for name, each in value.items()}
    return round(value, 3) if isinstance(value, float) else value


def main() -> None:
    on_stand_in = not torch.cuda.is_available()
    known = ["host", *(_COUNTING_PARTS if on_stand_in else ()), *_DEVICE_PARTS]
    parser = argparse.ArgumentParser(description=benchmarks.device.__doc__)
    parser.add_argument("--parts", nargs="+", choices=known, default=known, help="only these; shares need `card`")
    figures = run(parser.parse_args().parts, on_stand_in)
    print(json.dumps(_rounded(figures), indent=2))
    sys.exit(bool(figures["errors"]))


if __name__ == "__main__":
    main()
