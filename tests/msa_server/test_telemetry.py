"""Metrics, probes, traces and logs, and the dashboard and alerts that rest on them."""

import asyncio
import contextlib
import http.server
import json
import logging
import re
import threading
import time
from itertools import pairwise

import grpc
import httpx
import pytest
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from msa_core.errors import InvalidArgument, Unavailable
from msa_core.proto import api, api_pb2_grpc
from msa_core.rpc.server import listen
from msa_core.telemetry.logs import _Formatter
from msa_core.telemetry.probes import serving_probes
from msa_server.gateway.nodes.decode_stream import DecodeStream
from msa_server.gateway.probed import ProbedGateway
from tests.support import tiny
from tests.support.chart import CHART, DEPLOY, of_kind, render
from tests.support.cluster import ask, eventually, generate, put, start_cluster
from tests.support.command import daemon
from tests.support.files import write
from tests.support.programs import free_ports, running_program

ALERTS = CHART / "files" / "alerts.yaml"
MANUAL = DEPLOY.parent / "docs" / "operations.md"
CASE = tiny.CASES[12]


@pytest.fixture
async def watched(tmp_path):
    async with start_cluster(tmp_path, shards=2, replicas=2, decode=2, corpus=tiny.CORPUS) as cluster:
        cluster.gateway.owns_nodes = True
        yield cluster


async def samples(cluster):
    text = (await ProbedGateway(cluster.gateway).metrics()).decode()
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def total(found, name, **labels):
    values = [s.value for s in found if s.name == f"msa_{name}" and labels.items() <= s.labels.items()]
    assert values, name
    return sum(values)


async def test_the_metrics_add_up_to_what_requests_were_told(watched, monkeypatch):
    async def dying_once(_):
        monkeypatch.undo()
        raise Unavailable("it died")

    monkeypatch.setattr(DecodeStream, "next", dying_once)
    answers = [await ask(watched.api, case["question"]) for case in (CASE, tiny.CASES[0])]
    with pytest.raises(InvalidArgument):
        await ask(watched.api, " ")
    found, tokens = await samples(watched), sum(answer.usage.completion_tokens for answer in answers)
    rounds = sum(len(answer.rounds) for answer in answers)
    expected = {
        "generation_tokens_total": tokens,
        "prompt_tokens_total": sum(answer.usage.prompt_tokens for answer in answers),
        "inter_token_latency_seconds_count": tokens - 2,
        "time_to_first_token_seconds_sum": sum(answer.timings.first_token_seconds for answer in answers),
        "e2e_request_latency_seconds_sum": sum(answer.timings.total_seconds for answer in answers),
        "request_queue_time_seconds_sum": sum(answer.timings.queue_seconds for answer in answers),
        "routing_time_seconds_sum": sum(answer.timings.routing_seconds for answer in answers),
        "request_rounds_sum": rounds,
        "migrations_total": 1,
        "shard_healthy_replicas": 4,
        "shard_chunks": 2 * sum(shard.chunks for shard in watched.gateway.cluster.shards.values()),
    }
    assert {name: total(found, name) for name in expected} == pytest.approx(expected) and all(expected.values())
    assert [total(found, "requests_total", call="Ask", code=code) for code in ("OK", "INVALID_ARGUMENT")] == [2, 1]
    assert total(found, "routing_queries_total") >= rounds * 2 * 2
    assert all(total(found, name) for name in ("handoff_bytes_total", "fetch_bytes_total", "shard_bytes"))


async def test_queue_time_is_the_wait_for_blocks(tmp_path):
    async with start_cluster(tmp_path, grpc=False, kv_tokens=64) as cluster:
        stopping = {"max_tokens": 20, "ignore_eos": True}
        calls = (generate(cluster.api, token_ids={"ids": [token] * 40}, stopping=stopping) for token in (5, 6))
        first, second = sorted((done.timings for done in await asyncio.gather(*calls)), key=lambda t: t.total_seconds)
    assert second.queue_seconds > first.decode_seconds / 2 and second.queue_seconds < second.prefill_seconds


async def test_a_replica_that_cannot_keep_up_shows_as_its_shards_lag(watched, monkeypatch):
    async def refuse(*_):
        raise Unavailable("the disk is full")

    async def lags():
        found = await samples(watched)
        return [total(found, "shard_lag", shard=shard) for shard in "01"], total(found, "banks_stuck")

    async def shows(expected):
        return await lags() == expected

    await eventually(lambda: shows(([0, 0], 0)))
    monkeypatch.setattr(watched.memory[1], "_append", refuse)
    await put(watched.api, {"a": "one", "b": "two", "c": "three"})
    await eventually(lambda: shows(([0, 3], 1)))
    monkeypatch.undo()
    await eventually(lambda: shows(([0, 0], 0)))


async def test_a_gateways_probes_follow_its_life_and_survive_nonsense(loaded, monkeypatch):
    listener = listen("127.0.0.1", 0)
    host, port = listener.getsockname()
    async with (
        serving_probes(listener, ProbedGateway(loaded.gateway)),
        httpx.AsyncClient(base_url=f"http://{host}:{port}", trust_env=False) as http,
    ):
        for nonsense in (b"", b"\xff\r\n\r\n", b"x" * 100_000):
            _, writer = await asyncio.open_connection(host, port)
            writer.write(nonsense)
            writer.close()
        paths = ("/live", "/ready?verbose", "/metrics", "/other")
        assert [(await http.get(path)).status_code for path in paths] == [200, 200, 200, 404]
        monkeypatch.setattr(loaded.gateway, "draining", True)
        assert [(await http.get(path)).status_code for path in paths] == [200, 503, 200, 404]


async def test_the_dashboard_alerts_autoscalers_and_manual_name_only_what_exists(watched, tmp_path):
    rules = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
    panels = json.loads((CHART / "files" / "dashboard.json").read_text())["panels"]
    queries = [
        t["expr"].replace("$namespace", ".*").replace("$__rate_interval", "1m") for p in panels for t in p["targets"]
    ]
    scalers = of_kind(render(DEPLOY / "values" / "msa-4b-100m.yaml"), "HorizontalPodAutoscaler")
    await ask(watched.api, CASE["question"])
    existing = {sample.name for sample in await samples(watched) if sample.name.startswith("msa_")}
    assert set(re.findall(r"\bmsa_\w+", f"{queries} {rules} {scalers}")) <= existing
    families = {re.sub("_(bucket|sum|count)$", "", name).removeprefix("msa_") for name in existing}
    assert {*families, *(rule["alert"] for rule in rules)} <= set(re.findall(r"`(\w+)`", MANUAL.read_text()))

    # And a real Prometheus scrapes it, loads every rule, and has a series for every query.
    listener, [port] = listen("127.0.0.1", 0), free_ports(1)
    job = {"job_name": "msa", "static_configs": [{"targets": [f"127.0.0.1:{listener.getsockname()[1]}"]}]}
    config = {"global": {"scrape_interval": "200ms"}, "rule_files": [str(ALERTS)], "scrape_configs": [job]}
    flags = {
        "config.file": write(tmp_path / "prometheus.yaml", json.dumps(config)),
        "storage.tsdb.path": tmp_path / "series",
        "web.listen-address": f"127.0.0.1:{port}",
    }

    async def series(query):
        with contextlib.suppress(httpx.TransportError):
            response = await http.get("/query", params={"query": query})
            assert response.status_code in (200, 503), response.text
            return response.is_success and response.json()["data"]["result"]

    with running_program(tmp_path / "log", "prometheus", *(f"--{name}={value}" for name, value in flags.items())):
        async with (
            serving_probes(listener, ProbedGateway(watched.gateway)),
            httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}/api/v1", trust_env=False) as http,
        ):
            for query in queries:
                await eventually(lambda: series(query), 60)  # noqa: B023
            assert len((await http.get("/rules")).json()["data"]["groups"][0]["rules"]) == len(rules)
            assert not [rule["alert"] for rule in rules if await series(rule["expr"])]
            for memory in watched.memory[::2]:
                memory._worker = Stuck()
            for alert in ("MsaShardDown", "MsaCannotServe", "MsaEngineStuck", "MsaReplicaLost"):
                await eventually(lambda: series(next(r["expr"] for r in rules if r["alert"] == alert)))  # noqa: B023


class Stuck:
    problem = "it hangs"


@contextlib.contextmanager
def collecting():
    """An OTLP collector. Yields its URL, and the (service, span) pairs that it has had."""

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            for group in request.resource_spans:
                service = next(a.value.string_value for a in group.resource.attributes if a.key == "service.name")
                spans.extend((service, span) for scope in group.scope_spans for span in scope.spans)
            self.send_response_only(200)
            self.end_headers()

    spans = []
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", spans
        finally:
            server.shutdown()


@pytest.mark.long
def test_each_request_has_a_whole_trace_through_four_roles_and_its_id_in_the_log(tmp_path):
    def is_whole(id):
        """One tree, in which each role is called by the one before."""
        own = {span.span_id: (service, span) for service, span in list(spans) if span.trace_id.hex() == id}
        calls = {(own.get(span.parent_span_id, ("caller",))[0], service) for service, span in own.values()}
        roles = ["caller", "msa-gateway", "msa-decode", "msa-prefill", "msa-memory"]
        return calls == {*pairwise(roles), ("msa-decode", "msa-decode"), ("msa-prefill", "msa-prefill")}

    flags = (
        "--model",
        tiny.MODEL,
        "--data",
        tmp_path,
        "--corpus",
        tiny.CORPUS_FILE,
        "--memory=1",
        "--http",
        "--http-port=0",
    )
    with (
        collecting() as (url, spans),
        daemon(
            tmp_path / "log", "serve", *flags, f"--otlp-endpoint={url}", "--log-format=json", "--log-level=info"
        ) as server,
    ):
        server.wait_for("Ready")
        address, port = server.wait_for(r"gRPC on ([\d.:]+)")[1], server.wait_for(r"HTTP on port (\d+)")[1]
        with grpc.insecure_channel(address) as channel:
            # At once, so that they share prefill batches.
            calls = [
                api_pb2_grpc.InferenceServiceStub(channel).Ask(api.AskRequest(question=c["question"]))
                for c in tiny.CASES[:6]
            ]
            ids = [dict(call.trailing_metadata())["x-request-id"] for call in calls if list(call)]
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as web:
            parent = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
            ids.append(
                web.post("/v1/banks/default/ask", json={"question": CASE["question"]}, headers=parent).headers[
                    "x-request-id"
                ]
            )
            failed = web.get("/v1/banks/default/documents/private", headers={"traceparent": "nonsense"})
            assert 'msa_kv_cache_usage_perc{node="127.0.0.1:' in web.get("/metrics").text
        assert len(set(ids)) == 7 and ids[-1] == "ab" * 16
        deadline = time.monotonic() + 20
        while not all(map(is_whole, ids)) or not any(span.status.message == "NOT_FOUND" for _, span in spans):
            assert time.monotonic() < deadline, [(service, span.name) for service, span in spans]
            time.sleep(0.1)

    [*_, handoff] = ({each.key: each.value for each in span.attributes} for _, span in spans if span.name == "handoff")
    assert handoff["bytes"].int_value and handoff["seconds"].double_value >= handoff["overlapped_seconds"].double_value
    ended = {
        line["request_id"]: line for line in map(json.loads, server.log.read_text().splitlines()) if "call" in line
    }
    assert all((ended[id]["call"], ended[id]["code"], ended[id]["role"]) == ("Ask", "OK", "gateway") for id in ids)
    assert ended[failed.headers["x-request-id"]]["code"] == "NOT_FOUND"
    assert not any(text in f"{spans} {server.log.read_text()}" for text in (CASE["question"], "private"))


@pytest.mark.parametrize("as_json", [False, True])
def test_no_text_forges_a_line_of_the_log(as_json):
    record = logging.makeLogRecord({"msg": "%s", "args": ("a\nerror: b\r\x1b[2J\u2028c",), "levelname": "WARNING"})
    lines = _Formatter("gateway", as_json).format(record).splitlines()
    assert all(line.isprintable() for line in lines) and all(line.startswith(" ") for line in lines[1:])
