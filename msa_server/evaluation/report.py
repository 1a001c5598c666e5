"""Means, with 95% intervals by the percentile bootstrap over questions."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from msa_server.evaluation.metrics import RECALL_AT

_RESAMPLES = 2000
_RESAMPLES_AT_ONCE = 100
_ANSWERS = ("contains", "f1", "exact_match", "judge", "abstained", "unsupported")
_PLAIN = ("mrr", *_ANSWERS, "citation_precision", "citation_recall")


@dataclass
class Scores:
    """One system's, by metric and then by the question's index. A question may lack a metric."""

    metrics: defaultdict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    # The recall of one layer's selection, by round and layer.
    selections: defaultdict[tuple[int, int], dict[int, float]] = field(default_factory=lambda: defaultdict(dict))

    def mean(self, metric: str) -> float | None:
        return fmean(values.values()) if (values := self.metrics.get(metric)) else None


def report(ours: Scores, baselines: Mapping[str, Mapping[int, Scores]]) -> dict[str, Any]:
    """A baseline has scores for each number of passages, and is reported at its best."""
    rounds: defaultdict[int, dict[str, float]] = defaultdict(dict)
    for (index, layer), values in sorted(ours.selections.items()):
        rounds[index][str(layer)] = fmean(values.values())
    compared = {}
    for name, runs in baselines.items():
        each = {str(count): _summary(scores) | _differences(ours, scores) for count, scores in runs.items()}
        best = max(each.values(), key=lambda summary: (summary["contains"] or 0, summary["f1"] or 0))
        compared[name] = best | {"by_passages": each}
    routing = {"router_recall": _recall(ours, "router_recall"), "router_mrr": ours.mean("router_mrr")}
    return _summary(ours) | routing | {"round_recall": list(rounds.values()), "baselines": compared}


def interval(values: Collection[float]) -> list[float]:
    scores = np.fromiter(values, float)
    chance = np.random.default_rng(0)
    batches = (
        chance.choice(scores, (_RESAMPLES_AT_ONCE, len(scores))) for _ in range(0, _RESAMPLES, _RESAMPLES_AT_ONCE)
    )
    means = np.concatenate([batch.mean(axis=1) for batch in batches])
    return [float(bound) for bound in np.quantile(means, [0.025, 0.975])]


def _summary(scores: Scores) -> dict[str, Any]:
    return {
        "recall": _recall(scores, "recall"),
        **{metric: scores.mean(metric) for metric in (*_PLAIN, "passages")},
        "intervals": {metric: interval(values.values()) for metric, values in scores.metrics.items()},
    }


def _recall(scores: Scores, kind: str) -> dict[str, float | None]:
    return {str(k): scores.mean(f"{kind}@{k}") for k in RECALL_AT}


def _differences(ours: Scores, theirs: Scores) -> dict[str, Any]:
    """Ours less theirs, question by question."""
    differences = {}
    for metric, values in theirs.metrics.items():
        own = ours.metrics.get(metric, {})
        if pairs := [own[index] - value for index, value in values.items() if index in own]:
            differences[metric] = {"mean": fmean(pairs), "interval": interval(pairs)}
    return {"differences": differences}
