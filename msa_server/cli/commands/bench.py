"""`msa bench`, `msa bench-report` and `msa bench-compare`."""

import json
import math
from contextlib import closing
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from msa_core.errors import InvalidArgument, MsaError, Unavailable
from msa_core.runtime.folders import write_private
from msa_server.bench.comparison import compare
from msa_server.bench.outcome import Failed
from msa_server.bench.runner import Runner
from msa_server.bench.summary import Summary, summarize
from msa_server.bench.sweep import sweep as sweep_rates
from msa_server.bench.words import Words
from msa_server.cli.commands.bench_options import Load, Subject, parse_objectives, parse_percentiles
from msa_server.cli.options.flags import flag
from msa_server.cli.options.shared import Json, count
from msa_server.cli.output.formats import excerpt, print_json
from msa_server.cli.output.tables import print_table
from msa_server.progress import Bars
from msa_server.terminal import say

_LATE_MS = 100


async def bench(
    *,
    more: Annotated[list[str] | None, typer.Argument(metavar="[OBJECTIVE]...", help="More for --goodput.")] = None,
    load: Load,
    goodput: Annotated[
        list[str] | None, flag("Objectives for each request, such as ttft:500 tpot:50 e2el:9000.", metavar="NAME:MS")
    ] = None,
    sweep: Annotated[
        bool, flag("Find the highest rate that meets --goodput, from --request-rate or 1.", "--sweep")
    ] = False,
    sweep_steps: Annotated[int, count("How many runs a sweep takes.")] = 7,
    attainment: Annotated[float, flag("The share of requests that must meet them.", min=0, max=1)] = 0.9,
    metric_percentiles: Annotated[str, flag("Besides the median and p99.")] = "90",
    timeout: Annotated[float, flag("A request fails after so many seconds.", min=0.001)] = 600.0,
    label: Annotated[str, flag("The run's name in reports.")] = "",
    result_filename: Annotated[Path | None, flag("Save the result as JSON.")] = None,
    save_result: Annotated[bool, flag("The same, under a name with the date.", "--save-result")] = False,
    report: Annotated[Path | None, flag("Write an HTML report with plots.", metavar="FILE")] = None,
    as_json: Json = False,
    subject: Subject,
) -> None:
    """Load-test a gateway, or any server with OpenAI's API."""
    objectives, percentiles = parse_objectives([*(goodput or ()), *(more or ())]), parse_percentiles(metric_percentiles)
    if sweep and (load.trace or not objectives):
        raise InvalidArgument("--sweep needs --goodput, and sets the rate itself, so it takes no --trace")
    planner, date = load.planner(), datetime.now().strftime("%Y%m%d-%H%M%S")
    result_filename = result_filename or (Path(f"msa-bench-{date}.json") if save_result else None)
    for path in filter(None, (result_filename, report)):
        if not path.parent.is_dir() or path.is_dir():
            raise InvalidArgument(f"can't write {path}: it is a folder, or its folder doesn't exist")

    async with subject.open(synthetic=not load.questions) as backend:
        runner = Runner(backend, load.max_concurrency, timeout)
        try:
            model = await backend.model()
        except Failed as error:
            raise Unavailable(f"can't list the server's models ({error.status}): {error}") from None
        if planner.has_synthetic_questions:
            try:
                planner.use(await Words.measure(backend.count_tokens))
            except (Failed, MsaError) as error:
                say(f"warning: lengths are in words, since the server doesn't count tokens: {excerpt(str(error))}")
        if failures := [outcome for outcome in await runner.run(planner.warm_up()) if outcome.status]:
            raise MsaError(f"a warm-up request failed ({failures[0].status}): {failures[0].problem}")

        async def run(rate: float) -> Summary:
            plan, name = planner.at(rate), "Running" if math.isinf(rate) else f"Running at {rate:g} requests a second"
            with closing(Bars()) as bars:
                bars.show(name, 0, len(plan))
                outcomes = await runner.run(plan, lambda done: bars.show(name, done, len(plan)))
            summary = summarize(outcomes, objectives, percentiles)
            if sweep:
                say(f"At {rate:g} requests a second, {summary['attainment']:.0%} met the objectives")
            return {"label": label, "date": date, "backend": backend.name, "model_id": model} | load.at(rate) | summary

        first = 1.0 if sweep and math.isinf(load.request_rate) else load.request_rate
        result = await (sweep_rates(run, first, sweep_steps, attainment) if sweep else run(first))
    _conclude(result, as_json, result_filename, report)


def bench_report(
    *,
    results: Annotated[list[Path], typer.Argument(help="Files from `msa bench --result-filename`.")],
    report: Annotated[Path, flag("Where to write it.", metavar="FILE")] = Path("report.html"),
) -> None:
    """Compare saved runs in one HTML report."""
    from msa_server.bench.report import read_result, render

    write_private(report, render([read_result(path) for path in results]))
    say(f"The report is in {report}")


def bench_compare(
    *,
    before: Annotated[Path, typer.Argument(help="A file from `msa bench --result-filename`.")],
    after: Annotated[Path, typer.Argument(help="Another, of the same load.")],
    tolerance: Annotated[float, flag("The share by which a figure may be worse.", min=0)] = 0.1,
    as_json: Json = False,
) -> None:
    """Fail if a run is slower than an earlier one, or fails more requests."""
    from msa_server.bench.report import read_result

    try:
        figures = compare(read_result(before), read_result(after), tolerance)
    except (KeyError, TypeError) as error:
        raise InvalidArgument(f"one of the files isn't a whole result of `msa bench`: {error}") from None
    regressed = [figure.name for figure in figures if figure.regressed]
    if as_json:
        print_json({"ok": not regressed, "figures": list(map(asdict, figures))})
    else:
        shown = [(f, "not measured" if f.after is None else f"{f.after:.4g}") for f in figures]
        print_table(
            ("", "before", "after", ""), [(f.name, f"{f.before:.4g}", now, "worse" * f.regressed) for f, now in shown]
        )
    if regressed:
        raise MsaError(f"{after} is worse than {before} in {', '.join(regressed)}")


def _conclude(result: Summary, as_json: bool, saved: Path | None, report: Path | None) -> None:
    from msa_server.bench.report import render, rows

    if as_json:
        print_json(result)
    else:
        print_table(("", result["label"]), [(name, value) for name, [value] in rows([result])])
    for status, problem in result["error_examples"].items():
        say(f"warning: requests failed with {status}: {excerpt(problem, 300)}")
    for name, requests in result["unmeasured"].items():
        consequence = ", and so miss that objective" if name in result["objectives"] else ""
        say(f"warning: {requests} of the answers streamed too little for a {name}{consequence}")
    if result["uncounted"]:
        say("warning: the server sent no usage, so each piece of text counts as one token")
    if result["max_lateness_ms"] > _LATE_MS:
        say(f"warning: the harness sent a request {result['max_lateness_ms']:.0f} ms late, which counts as latency")
    if "sweep" in result and not (result["max_request_rate"] and result["min_failing_rate"]):
        say(f"warning: {'every' if result['max_request_rate'] else 'no'} rate that was tried met the objectives")
    if saved:
        write_private(saved, json.dumps(result) + "\n")
        say(f"The result is in {saved}")
    if report:
        write_private(report, render([result]))
        say(f"The report is in {report}")
    if not result["completed"]:
        raise MsaError("no request succeeded")
