"""A run's figures, under the keys of `vllm bench serve`, with some of our own."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean, pstdev
from typing import Any, TypeAlias

from msa_server.bench.outcome import Outcome

Summary: TypeAlias = dict[str, Any]

FORMAT_KEY, FORMAT_VERSION = "msa_bench_format", 1
METRICS = {
    "ttft": "time to first token",
    "tpot": "time per output token",
    "itl": "inter-token latency",
    "e2el": "end-to-end latency",
}
_TIMELINE_POINTS = 1000


def summarize(outcomes: Sequence[Outcome], objectives: Mapping[str, float], percentiles: Sequence[float]) -> Summary:
    """`objectives` are in milliseconds. Only requests that succeeded have latencies; a figure of none is None.

    A request meets an objective only if that latency was measured.
    """
    asked, writes = ([o for o in outcomes if o.work.is_write == kind] for kind in (False, True))
    done, start = [o for o in asked if not o.status], min(o.began for o in outcomes)
    duration = max(o.ended for o in asked) - start
    latencies = [{name: 1000 * seconds for name, seconds in o.latencies().items()} for o in done]
    good = sum(all(own.get(name, math.inf) <= most for name, most in objectives.items()) for own in latencies)
    samples = {name: sorted(own[name] for own in latencies if name in own) for name in METRICS}
    samples["itl"] = sorted(1000 * (later - earlier) for o in done for earlier, later in pairwise(o.arrivals))
    tokens_in, tokens_out = sum(o.input_tokens for o in done), sum(o.output_tokens for o in done)
    write_times = sorted(1000 * (o.ended - o.began) for o in writes if not o.status)
    failures = [o for o in outcomes if o.status]
    return {
        FORMAT_KEY: FORMAT_VERSION,
        "num_prompts": len(asked),
        "duration": duration,
        "completed": len(done),
        "failed": len(asked) - len(done),
        "total_input_tokens": tokens_in,
        "total_output_tokens": tokens_out,
        "request_throughput": len(done) / duration,
        "request_goodput": good / duration if objectives else None,
        "output_throughput": tokens_out / duration,
        "total_token_throughput": (tokens_in + tokens_out) / duration,
        **{key: value for name in METRICS for key, value in _spread(name, samples[name], percentiles).items()},
        "objectives": dict(objectives),
        "attainment": good / len(asked),
        "unmeasured": {name: count for name in ("ttft", "tpot") if (count := len(done) - len(samples[name]))},
        "uncounted": sum(not o.is_counted for o in done),
        "errors": dict(Counter(o.status for o in failures)),
        "error_examples": {o.status: o.problem for o in reversed(failures)},
        "mean_stage_ms": {s: 1000 * fmean(o.stages[s] for o in done) for s in (done[0].stages if done else ())},
        "handoff": _handoff([o for o in done if o.handoff_seconds]),
        "writes_completed": len(write_times),
        "writes_failed": len(writes) - len(write_times),
        **_spread("write", write_times, percentiles),
        "max_lateness_ms": 1000 * max(o.lateness for o in outcomes),
        # For plots: every percentile, and some requests as (seconds from the start, latency, failed).
        "quantiles_ms": {name: [percentile(own, p) for p in range(101)] for name, own in samples.items() if own},
        "timeline": [
            [round(o.began - start, 3), round(1000 * (o.ended - o.began), 1), bool(o.status)]
            for o in asked[:: -(-len(asked) // _TIMELINE_POINTS)]
        ],
    }


def percentile(ordered: Sequence[float], share: float) -> float:
    """Interpolated, as NumPy's is."""
    index, part = divmod((len(ordered) - 1) * share / 100, 1)
    low = ordered[int(index)]
    return low + part * (ordered[int(index) + 1] - low) if part else low


def _handoff(outcomes: Sequence[Outcome]) -> dict[str, float] | None:
    """Of the requests that had one. `overlap` is the share of its time in which the prompt was still being computed."""
    if not outcomes:
        return None
    size = sum(o.handoff_bytes for o in outcomes)
    seconds = sum(o.handoff_seconds for o in outcomes)
    return {
        "requests": len(outcomes),
        "mean_bytes": size / len(outcomes),
        "mean_ms": 1000 * seconds / len(outcomes),
        "gb_per_second": size / seconds / 1e9,
        "overlap": sum(o.handoff_overlapped_seconds for o in outcomes) / seconds,
    }


def _spread(name: str, ordered: Sequence[float], percentiles: Sequence[float]) -> dict[str, float | None]:
    shares = {"median": 50.0} | {f"p{share:g}": share for share in (*percentiles, 99)}
    figures = {kind: percentile(ordered, share) if ordered else None for kind, share in shares.items()}
    moments = {"mean": fmean(ordered), "std": pstdev(ordered)} if ordered else dict.fromkeys(("mean", "std"))
    return {f"{kind}_{name}_ms": value for kind, value in (moments | figures).items()}
