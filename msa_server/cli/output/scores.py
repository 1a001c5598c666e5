"""`msa eval`'s results as tables for people."""

from typing import Any

from msa_server.cli.output.tables import print_table


def print_report(report: dict[str, Any]) -> None:
    """A row for each metric, and a column for each system."""
    baselines = report["baselines"]
    names = [f"{name} (ours ahead by)" for name in baselines]
    rows: list[tuple[object, ...]] = [
        (metric, _own(report, metric), *(_compared(baseline, metric) for baseline in baselines.values()))
        for metric in report["intervals"]
    ]
    print_table((f"{report['questions']:,} questions", "ours (95% interval)", *names), rows)
    for index, layers in enumerate(report["round_recall"], 1):
        print(f"Round {index}, recall by layer: {', '.join(f'{layer}: {r:.2f}' for layer, r in layers.items())}")
    for name, share in (report["declining"] or {}).items():
        if share is not None:
            print(f"{name.replace('_', ' ').capitalize()}: {share:.1%}")
    if report.get("found") is not None:
        print(f"Needles found: {report['found']:.0%}")


def print_paper(results: dict[str, Any]) -> None:
    keys, named = ("judge", "paper", "contains", "f1"), results["benchmarks"] | {"average": results}
    rows = [(name, *("" if row[key] is None else f"{row[key]:.3f}" for key in keys)) for name, row in named.items()]
    print_table(("benchmark", "judge", "MSA-4B in the paper", "contains", "f1"), rows)


def _mean(report: dict[str, Any], metric: str) -> str:
    kind, _, k = metric.partition("@")
    return f"{report[kind][k] if k else report[kind]:.3f}"


def _own(report: dict[str, Any], metric: str) -> str:
    return "{} ({:.3f} to {:.3f})".format(_mean(report, metric), *report["intervals"][metric])


def _compared(baseline: dict[str, Any], metric: str) -> str:
    if not (difference := baseline["differences"].get(metric)):
        return ""
    return "{} ({:+.3f} to {:+.3f})".format(_mean(baseline, metric), *difference["interval"])
