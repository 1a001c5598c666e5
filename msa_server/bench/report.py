"""Saved results, and the page that compares them."""

import json
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

import jinja2

from msa_core.errors import InvalidArgument, Mismatch, describe
from msa_server.bench import plots
from msa_server.bench.plots import Plot, Series, plot
from msa_server.bench.summary import FORMAT_KEY, FORMAT_VERSION, METRICS, Summary
from msa_server.files.decoding import text_at

_TOTALS = {
    "backend": "backend",
    "model_id": "model",
    "request_rate": "requests sent a second",
    "max_concurrency": "most at once",
    "completed": "completed",
    "failed": "failed",
    "duration": "duration, s",
    "request_throughput": "requests a second",
    "request_goodput": "goodput, requests a second",
    "output_throughput": "output tokens a second",
    "max_request_rate": "highest rate within the objectives",
}


def read_result(path: Path) -> Summary:
    text = text_at(path)
    try:
        result: Summary = json.loads(text)
        if result[FORMAT_KEY] > FORMAT_VERSION:
            raise Mismatch(f"{path} has format {result[FORMAT_KEY]}; this release reads up to {FORMAT_VERSION}")
        result["label"] = result["label"] or path.stem
        render([result])
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise InvalidArgument(f"{path} isn't a whole result of `msa bench`: {describe(error)}") from None
    return result


def render(runs: Sequence[Summary]) -> str:
    """One file, with no script and nothing from elsewhere."""
    template = jinja2.Template(files(__package__).joinpath("report.html").read_text("utf-8"), autoescape=True)
    labels = [run["label"] or f"run {index}" for index, run in enumerate(runs, 1)]
    return str(template.render(labels=labels, rows=rows(runs), plots=filter(None, _plots(runs)), frame=plots))


def rows(runs: Sequence[Summary]) -> list[tuple[str, list[str]]]:
    """Each figure that any run has, with its value in each."""
    figures = [dict(_figures(run)) for run in runs]
    names = dict.fromkeys(name for own in figures for name, value in own.items() if value is not None)
    return [(name, [_shown(own.get(name)) for own in figures]) for name in names]


def _figures(run: Summary) -> Iterator[tuple[str, object]]:
    yield from ((name, run.get(key)) for key, name in _TOTALS.items())
    for metric, name in (*METRICS.items(), ("write", "write latency")):
        kinds = [key.partition("_")[0] for key in run if key.endswith(f"_{metric}_ms") and not key.startswith("std")]
        values = [run[f"{kind}_{metric}_ms"] for kind in kinds]
        yield f"{name}, ms: {' / '.join(kinds)}", None if None in values else " / ".join(map(_shown, values))
    yield from ((f"mean {stage} time, ms", value) for stage, value in run["mean_stage_ms"].items())
    if handoff := run.get("handoff"):
        yield "mean handoff, MB", handoff["mean_bytes"] / 1e6
        yield "mean handoff time, ms", handoff["mean_ms"]
        yield "handoff hidden behind prefill, %", 100 * handoff["overlap"]
    yield "writes completed", run["writes_completed"] or None
    yield from ((f"errors with status {status}", count) for status, count in run["errors"].items())


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def _plots(runs: Sequence[Summary]) -> Iterator[Plot | None]:
    for metric, name in METRICS.items():
        lines = [Series(i, list(enumerate(run["quantiles_ms"].get(metric, ())))) for i, run in enumerate(runs)]
        yield plot(name.capitalize(), "percentile", "ms", lines)
    requests = [
        Series(i, [(at, latency) for at, latency, failed in run["timeline"] if failed == wanted], style)
        for i, run in enumerate(runs)
        for wanted, style in ((False, "dots"), (True, "crosses"))
    ]
    yield plot("Each request; a cross is a failure", "seconds from the start", "end-to-end ms", requests)
    for key, title, unit in (
        ("request_goodput", "Sweep: goodput", "requests a second"),
        ("p99_ttft_ms", "Sweep: p99 time to first token", "ms"),
        ("p99_itl_ms", "Sweep: p99 inter-token latency", "ms"),
    ):
        curves = [
            Series(
                i, [(step["request_rate"], step[key]) for step in run.get("sweep", ()) if step[key] is not None], "both"
            )
            for i, run in enumerate(runs)
        ]
        yield plot(title, "requests sent a second", unit, curves)
