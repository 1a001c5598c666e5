"""The headline ratios, and the gateway's CPU for a token, measured afresh, as JSON.

Those against llama.cpp are null without it, and the figures behind them go to standard error.
 `python -m benchmarks.llama` builds the peer.
"""

import contextlib
import json
import sys

from benchmarks import engine, index, llama, overheads, routing
from benchmarks.timing import LARGE, SMOL, report


def main() -> None:
    with contextlib.redirect_stdout(sys.stderr):
        report(**(scan := routing.measure()))
        report(**(indexed := index.measure()))
        report(**(served := engine.measure(SMOL) if llama.find() else {}))
        large = {}
        for weights in llama.KINDS if llama.find() else ():
            report(**(figures := engine.measure(LARGE, weights=weights, stream_counts=(1,))))
            large[weights] = figures["decode_1"]
        report(**(gateway := overheads.measure_gateway(SMOL)))
    ratios = {"routing_scan": scan["ratio"], "routing_index": indexed["ratio"]}
    ratios |= {job: served.get(job) for job in ("decode_1", "decode_8", "prefill")}
    ratios |= {"decode_1_large": large.get("int8"), "decode_1_4bit": large.get("int4")}
    ratios["gateway_ms"] = gateway["ms_at_8_streams"]
    print(json.dumps({name: ratio and round(ratio, 3) for name, ratio in ratios.items()}))


if __name__ == "__main__":
    main()
