"""Whether one run is worse than another."""

from dataclasses import dataclass

from msa_core.errors import Mismatch
from msa_server.bench.summary import Summary

_HIGHER_IS_BETTER = ("request_throughput", "output_throughput", "request_goodput", "attainment", "max_request_rate")
_LOWER_IS_BETTER = tuple(f"{kind}_{name}_ms" for name in ("ttft", "tpot", "e2el") for kind in ("median", "p99"))
# What must be equal for two runs to have had the same load. A sweep chooses its own rate.
_LOAD = ("num_prompts", "max_concurrency", "burstiness", "objectives", "request_rate")


@dataclass(frozen=True)
class Figure:
    name: str
    before: float
    # None if it is no longer measured.
    after: float | None
    regressed: bool


def compare(before: Summary, after: Summary, tolerance: float) -> list[Figure]:
    """Each figure that `before` has. It may be worse by the share `tolerance`; no more requests may fail."""
    for name in _LOAD[:-1] if "sweep" in before and "sweep" in after else _LOAD:
        if before.get(name) != after.get(name):
            raise Mismatch(f"the runs had other loads: {name} is {before.get(name)} against {after.get(name)}")

    figures = [
        Figure(name, before[name], after[name], after[name] > before[name]) for name in ("failed", "writes_failed")
    ]
    for name in (*_HIGHER_IS_BETTER, *_LOWER_IS_BETTER):
        old, new = before.get(name), after.get(name)
        if old is None or (name == "attainment" and not before["objectives"]):
            continue
        holds = new is not None and (
            new >= old * (1 - tolerance) if name in _HIGHER_IS_BETTER else new <= old * (1 + tolerance)
        )
        figures.append(Figure(name, old, new, not holds))
    return figures
