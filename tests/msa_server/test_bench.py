"""`msa bench`: its figures against servers with known delays, and the command."""

import asyncio
import contextlib
import json
import math
import random
import selectors
import statistics
from itertools import pairwise

import numpy
import pytest
from aiohttp import web as aioweb

from msa_core.errors import Exhausted, InvalidArgument, Mismatch
from msa_core.proto import api
from msa_server.bench.comparison import compare
from msa_server.bench.grpc_backend import GrpcBackend
from msa_server.bench.openai_backend import OpenAiBackend, http_session
from msa_server.bench.report import read_result
from msa_server.bench.runner import Runner
from msa_server.bench.summary import percentile, summarize
from msa_server.bench.sweep import sweep
from msa_server.bench.words import Words
from msa_server.bench.workload import Lengths, Work, Workload, read_trace
from tests.support import tiny
from tests.support.cluster import listed
from tests.support.command import msa, msa_json
from tests.support.files import write

# A token after 200 ms, and four more, 50 ms apart.
FIRST, NEXT, TOKENS = 0.2, 0.05, 5


class Skipping(selectors.DefaultSelector):
    """Moves its clock on instead of waiting, so that delays are exact whatever the machine is doing."""

    now = 0.0

    def select(self, timeout=None):
        # Loopback delivers at once, so with nothing to read, all that is left is to wait.
        ready = super().select(0 if timeout is not None else None)
        self.now += 0 if ready else timeout or 0
        return ready


def in_simulated_time(main):
    def loop():
        made = asyncio.SelectorEventLoop(selector := Skipping())
        made.time = lambda: selector.now
        return made

    def run():
        with asyncio.Runner(loop_factory=loop) as runner:
            return runner.run(main)

    return asyncio.to_thread(run)


class Known:
    """A gateway that serves so many at once, and refuses "no"."""

    def __init__(self, slots=1000, hidden=0):
        self._slots, self._hidden = asyncio.Semaphore(slots), hidden

    async def tokens(self):
        async with self._slots:
            for count in range(1, TOKENS + 1):
                await asyncio.sleep(FIRST if count == 1 else NEXT)
                yield count + self._hidden

    async def ask(self, request):
        if request.question == "no":
            raise Exhausted("full")
        yield api.AskResponse(round={})
        async for count in self.tokens():
            yield api.AskResponse(text="x", usage={"completion_tokens": count})
        timings = {"prefill_seconds": 0.2, "queue_seconds": 0.01, "routing_seconds": 0.04, "decode_seconds": 0.2}
        yield api.AskResponse(answer={"usage": {"prompt_tokens": 7, "completion_tokens": count}, "timings": timings})


@contextlib.asynccontextmanager
async def known_over_http(known, chat):
    async def complete(request):
        body = await request.json()
        text = body["messages"][0]["content"] if chat else body["prompt"]
        if text == "no":
            return aioweb.Response(status=429, text="full")
        await (response := aioweb.StreamResponse()).prepare(request)

        async def send(chunk):
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

        await send({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        async for _ in known.tokens():
            await send({"choices": [{"delta": {"content": "x"}} if chat else {"text": "x"}]})
        ending = {"cut": [], "broken": [{"error": {"message": "it died"}}], "odd": [[]]}
        usage = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": TOKENS}}
        for chunk in ending.get(text, [{"choices": [{"finish_reason": "length"}]}, usage]):
            await send(chunk)
        return response

    app = aioweb.Application()
    app.router.add_post("/v1/chat/completions" if chat else "/v1/completions", complete)
    await (runner := aioweb.AppRunner(app)).setup()
    await aioweb.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        async with http_session("", None) as session:
            yield OpenAiBackend(session, f"http://127.0.0.1:{runner.addresses[0][1]}", chat, "default", {})
    finally:
        await runner.cleanup()


async def measure(plan, kind="grpc", concurrency=None, objectives=(), timeout=600, **server):
    known = Known(**server)
    grpc = contextlib.nullcontext(GrpcBackend(known, "default", True, True))
    async with grpc if kind == "grpc" else known_over_http(known, kind == "chat") as backend:
        return summarize(await Runner(backend, concurrency, timeout).run(plan), dict(objectives), [90])


def evenly(count, rate):
    return Workload(0, Words(), Lengths(4, TOKENS)).paced(count, rate, math.inf)


def assert_figures(summary, **expected):
    assert {name: summary[name] for name in expected} == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kind", ["grpc", "chat", "completions"])
async def test_known_delays_come_out_as_they_are(kind):
    plan = [*evenly(10, 10), Work("no", at=0.9)]
    summary = await in_simulated_time(measure(plan, kind, objectives={"ttft": 201, "tpot": 51}))
    for name, milliseconds in {"ttft": 200, "tpot": 50, "itl": 50, "e2el": 400}.items():
        assert_figures(summary, **{f"{kind}_{name}_ms": milliseconds for kind in ("mean", "median", "p90", "p99")})
    assert_figures(summary, completed=10, failed=1, duration=1.3, total_input_tokens=70, attainment=10 / 11)
    assert_figures(summary, request_throughput=10 / 1.3, request_goodput=10 / 1.3, output_throughput=50 / 1.3)
    assert summary["errors"] == {"RESOURCE_EXHAUSTED" if kind == "grpc" else "429": 1}
    if kind == "grpc":
        assert_figures(summary["mean_stage_ms"], queue=10, routing=40, prefill=150, decode=200)


@pytest.mark.parametrize("limit", [{"slots": 1}, {"concurrency": 1}], ids=["at the server", "in the harness"])
async def test_in_an_open_loop_waiting_counts_from_the_planned_time(limit):
    # One arrives every 100 ms and takes 400, so each waits 300 ms longer than the last.
    summary = await in_simulated_time(measure(evenly(11, 10), objectives={"ttft": 1000}, **limit))
    assert_figures(summary, median_ttft_ms=1700, p99_ttft_ms=3170, median_itl_ms=50, request_goodput=3 / 4.4)


async def test_in_a_closed_loop_it_does_not():
    summary = await in_simulated_time(measure(evenly(12, math.inf), concurrency=3))
    assert_figures(summary, p99_ttft_ms=200, duration=1.6, request_throughput=7.5)


async def test_tokens_before_the_first_text_do_not_flatter_tpot():
    assert_figures(await in_simulated_time(measure(evenly(1, 1), hidden=20)), mean_tpot_ms=50, total_output_tokens=25)


async def test_a_stream_that_breaks_or_takes_too_long_is_a_failure():
    summary = await in_simulated_time(measure([Work("cut"), Work("broken"), Work("odd")], "chat"))
    assert summary["errors"] == {"INCOMPLETE": 1, "STREAM_ERROR": 1, "MALFORMED": 1} and summary["p99_ttft_ms"] is None
    assert (await in_simulated_time(measure(evenly(2, 1), timeout=0.3)))["errors"] == {"TIMEOUT": 2}


@pytest.mark.parametrize("start", [1, 40])
async def test_a_sweep_finds_the_servers_capacity(start):
    async def run(rate):
        return await measure(evenly(200, rate), objectives={"ttft": 210}, slots=2) | {"request_rate": rate}

    result = await in_simulated_time(sweep(run, start, 10, 0.9))
    assert 4.9 < result["max_request_rate"] == result["request_rate"] < 5.01 < result["min_failing_rate"]


def test_percentiles_are_numpys():
    values = sorted(numpy.random.default_rng(0).exponential(size=37))
    assert [percentile(values, p) for p in (0, 50, 99.9, 100)] == pytest.approx(
        numpy.percentile(values, [0, 50, 99.9, 100])
    )


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2), (math.inf, 0)])
def test_arrivals_have_the_rate_burstiness_and_writes_that_were_asked_for(burstiness, variation):
    plan = Workload(0, Words(), Lengths(10, 20, 0.5), write_share=0.2).paced(4000, 8, burstiness)
    asked = [work for work in plan if not work.is_write]
    gaps = [later.at - earlier.at for earlier, later in pairwise(asked)]
    assert statistics.fmean(gaps) == pytest.approx(1 / 8) and len(plan) == 5000
    assert statistics.pstdev(gaps) * 8 == pytest.approx(variation, abs=0.15)
    assert {work.max_tokens for work in asked} == set(range(10, 31))


async def test_synthetic_text_has_the_length_that_was_asked_for_in_the_servers_tokens(loaded):
    async def count(text):
        return len((await loaded.api.tokenize(api.TokenizeRequest(text=text, bare=True))).token_ids)

    words = await Words.measure(count)
    for length in (1, 17, 600):
        assert await count(words.text(length, random.Random(length))) == pytest.approx(length, abs=2)
    assert await count(Words().text(600, random.Random(0))) > 900


async def test_an_objective_that_was_never_measured_is_missed():
    class Brief(Known):
        async def tokens(self):
            yield 1

    outcomes = await Runner(GrpcBackend(Brief(), "default", True, True), None, 60).run(evenly(3, 1000))
    summary = summarize(outcomes, {"tpot": 1e6}, [])
    assert (summary["completed"], summary["attainment"], summary["unmeasured"]) == (3, 0, {"tpot": 3})


async def test_a_run_that_is_slower_or_fails_more_is_a_regression(tmp_path):
    plan = evenly(6, 10)
    usual, slow = [await in_simulated_time(measure(plan, slots=slots)) for slots in (9, 1)]
    failing = await in_simulated_time(measure([*plan[:-1], Work("no", at=plan[-1].at)]))

    def regressed(before, after):
        return {figure.name for figure in compare(before, after, 0.1) if figure.regressed}

    assert not regressed(usual, usual) and not regressed(slow, usual)
    assert {"p99_ttft_ms", "request_throughput"} <= regressed(usual, slow) and "failed" in regressed(usual, failing)
    assert regressed(usual, usual | {"median_tpot_ms": None}) == {"median_tpot_ms"}
    with pytest.raises(Mismatch, match="other loads"):
        regressed(usual | {"num_prompts": 6}, usual | {"num_prompts": 7})

    head = {"msa_bench_format": 1, "label": "", "num_prompts": 6, "max_concurrency": None, "request_rate": 10}
    good, bad = (write(tmp_path / name, json.dumps(run | head)) for name, run in (("a", usual), ("b", slow)))
    assert msa_json("bench-compare", good, good)[0]["ok"]
    assert "is worse than" in msa("bench-compare", good, bad, check=False).stderr


def test_a_trace_keeps_its_times_and_a_bad_row_is_named(tmp_path):
    workload, rows = (
        Workload(0, Words(), Lengths(1, 9)),
        "timestamp,question,input_length,output_length\n7500,Why?,,\n7000,,3,2\n",
    )
    first, second = workload.replayed(read_trace(write(tmp_path / "trace.csv", rows), None))
    assert (len(first.text.split()), first.max_tokens, first.at, second) == (3, 2, 0, Work("Why?", 9, 0.5))
    for row in ('{"timestamp": "soon", "question": "q"}', '{"timestamp": 1}', '{"timestamp": 1, "input_length": 0}'):
        with pytest.raises(InvalidArgument, match=r"trace\.jsonl.*must be a"):
            read_trace(write(tmp_path / "trace.jsonl", row), None)


@pytest.mark.long
async def test_the_command_loads_both_ports_writes_cleans_up_and_compares(loaded, web, tmp_path):
    def bench(label, *flags):
        common = ("--num-prompts=6", "--output-len=40", "--write-share=0.25", "--goodput", "ttft:60000", "tpot:9000")
        return msa_json("bench", *common, *flags, "--label", label, "--result-filename", tmp_path / f"{label}.json")[0]

    def run():
        msa("add", "--server", loaded.address, "--bank=bench", tiny.CORPUS_FILE)
        asked = ("--bank=bench", "--questions", tiny.ROOT / "questions.json", "--max-concurrency=3")
        results = [bench("<b>grpc", "--server", loaded.address, *asked), bench("http", "--base-url", web.url, *asked)]
        msa("bench-report", *tmp_path.glob("*.json"), "--report", tmp_path / "report.html")
        return results

    for result in await asyncio.to_thread(run):
        assert (result["completed"], result["failed"], result["writes_completed"], result["attainment"]) == (6, 0, 2, 1)
        assert result["total_output_tokens"] > 6 * 20 and 0 < result["median_ttft_ms"] <= result["median_e2el_ms"]
    assert len(await listed(loaded.api, "bench")) == 40
    report = (tmp_path / "report.html").read_text()
    assert report.count("<polyline") == 8 and "&lt;b&gt;grpc" in report and "<b>" not in report

    saved = json.loads((tmp_path / "http.json").read_text())
    with pytest.raises(Mismatch, match="has format 2"):
        read_result(write(tmp_path / "later", json.dumps(saved | {"msa_bench_format": 2})))
    for damaged in ("{", "[]", json.dumps(saved | {"timeline": 3})):
        with pytest.raises(InvalidArgument, match="isn't a whole result"):
            read_result(write(tmp_path / "damaged", damaged))


def test_a_result_saved_in_format_1_opens():
    assert read_result(tiny.ROOT.parent / "stored" / "bench-format-1.json")["completed"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--goodput", "itl:5"], "ttft:MS"),
        (["--sweep"], "needs --goodput"),
        (["--request-rate=0"], "above 0"),
        (["--backend=openai"], "--base-url"),
        (["--base-url=localhost:1"], "a URL"),
        (["--base-url=http://127.0.0.1:1"], "can't list the server's models"),
        (["--server=127.0.0.1:1"], "can't reach"),
        (["--report=no/such/folder/report.html"], "can't write"),
    ],
)
def test_a_mistake_is_named_before_any_load(flags, named):
    result = msa("bench", *flags, check=False)
    assert result.returncode and named in result.stderr and result.stderr.count("\n") == 1
