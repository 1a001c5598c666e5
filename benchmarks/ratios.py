"""The five headline ratios, measured afresh, as JSON. Those against llama.cpp are null without it.

The figures behind them go to standard error. `python -m benchmarks.llama` builds the peer.
"""

import contextlib
import json
import sys

from benchmarks import engine, index, llama, routing
from benchmarks.timing import SMOL, report


def main() -> None:
    with contextlib.redirect_stdout(sys.stderr):
        report(**(scan := routing.measure()))
        report(**(indexed := index.measure()))
        report(**(served := engine.measure(SMOL) if llama.find() else {}))
    ratios = {"routing_scan": scan["ratio"], "routing_index": indexed["ratio"]}
    ratios |= {job: served.get(job) for job in ("decode_1", "decode_8", "prefill")}
    print(json.dumps({name: ratio and round(ratio, 2) for name, ratio in ratios.items()}))


if __name__ == "__main__":
    main()
