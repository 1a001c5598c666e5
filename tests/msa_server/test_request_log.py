"""What a caller and an operator can find out about one request."""

import asyncio
import contextlib
import logging

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2

from msa_core.errors import DeadlineExceeded
from msa_core.proto import api, api_pb2_grpc
from msa_core.runtime.tasks import running
from msa_server import AsyncClient
from tests.support import tiny
from tests.support.cluster import ask, break_streams, eventually, generate, start_cluster

ENDLESS = api.GenerateRequest(text="Once", stopping={"max_tokens": 9000, "ignore_eos": True})
GIVEN = (("x-request-id", "mine-1"),)


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "msa_server")
    return lambda text: [record.fields for record in caplog.records if record.getMessage().startswith(text)]


@pytest.fixture
async def stub(loaded):
    async with grpc.aio.insecure_channel(loaded.address) as channel:
        yield api_pb2_grpc.InferenceServiceStub(channel)


def details_of(error):
    status = status_pb2.Status.FromString(error.trailing_metadata()["grpc-status-details-bin"])
    assert (status.code, status.message) == (error.code().value[0], error.details())
    kinds = {}
    for detail in status.details:
        name = detail.TypeName().rpartition(".")[2]
        kinds[name] = getattr(error_details_pb2, name).FromString(detail.value)
    return kinds


async def test_a_requests_line_has_its_bank_tokens_nodes_and_stages(loaded, logged):
    answer = await ask(loaded.api, tiny.CASES[12]["question"])
    await eventually(lambda: logged("a call ended"))
    [line] = logged("a call ended")
    told = {name: getattr(answer.usage, name) for name in ("prompt_tokens", "completion_tokens")}
    told |= {field.name: pytest.approx(value, abs=1e-4) for field, value in answer.timings.ListFields()}
    assert {name: line[name] for name in told} == told and (line["bank"], line["code"]) == ("default", "OK")
    nodes = {member.status.role: member.address for member in loaded.gateway.cluster.members}
    assert (line["prefill_nodes"], line["decode_nodes"]) == (nodes["prefill"], nodes["decode"])

    batch = api.BatchAskRequest(requests=[{"question": "q", "stopping": {"max_tokens": 2}}] * 2)
    [_ async for _ in loaded.api.batch_ask(batch)]
    assert sorted(line["batch_index"] for line in logged("a call ended") if "batch_index" in line) == [0, 1]


async def test_an_answer_tells_how_long_prompts_held_it_up_and_how_long_it_was_paused(tmp_path):
    async def prompting():
        for token in range(5, 500):
            await generate(cluster.api, token_ids={"ids": [token] * 900}, stopping={"max_tokens": 1})

    def answering(token, tokens):
        return generate(
            cluster.api, token_ids={"ids": [token] * 8}, stopping={"max_tokens": tokens, "ignore_eos": True}
        )

    async with start_cluster(tmp_path, grpc=False, one_engine=True, kv_tokens=1200, speculation=False) as cluster:
        alone = (await answering(5, 40)).timings
        async with running(prompting()):
            beside = (await answering(6, 40)).timings
        assert beside.held_up_seconds > beside.decode_seconds / 4 and alone.paused_seconds == 0
        crowded = [done.timings for done in await asyncio.gather(answering(7, 900), answering(8, 900))]
        assert max(timings.paused_seconds for timings in crowded) > min(each.decode_seconds for each in crowded) / 10
        for timings in (alone, beside, *crowded):
            assert timings.paused_seconds + timings.held_up_seconds <= timings.total_seconds


async def test_joins_losses_and_moves_are_logged(tmp_path, logged, monkeypatch):
    async with start_cluster(tmp_path, decode=2, grpc=False) as cluster:
        assert sorted(line["node_role"] for line in logged("a node has joined")) == [
            "decode",
            "decode",
            "memory",
            "prefill",
        ]
        break_streams(monkeypatch, cluster, after=1)
        await generate(cluster.api, text="Once", stopping={"max_tokens": 9, "ignore_eos": True})
        assert [line["cause"] for line in logged("a request moves")] == ["UNAVAILABLE"]
        cluster.memory[0]._worker.fail("it has broken")
        await cluster.gateway.cluster.probe()
        assert len(logged("a node is lost: it has broken")) == 4


async def test_a_callers_id_is_kept_and_comes_first(stub, http):
    call = stub.Generate(ENDLESS, metadata=GIVEN)
    assert (await call.initial_metadata())["x-request-id"] == "mine-1" and not call.done()
    call.cancel()
    for metadata in ((), (("x-request-id", "two words"),)):
        assert (
            len(
                (await stub.Search(api.SearchRequest(question="q"), metadata=metadata).initial_metadata())[
                    "x-request-id"
                ]
            )
            == 32
        )
    assert (await http.get("/v1/banks/absent", headers=dict(GIVEN))).headers["x-request-id"] == "mine-1"


async def test_errors_carry_standard_details(stub, tmp_path):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await stub.Search(api.SearchRequest(question="q", bank="雾" * 900), metadata=GIVEN)
    details = details_of(caught.value)
    assert (details["ErrorInfo"].reason, details["RequestInfo"].request_id) == ("NOT_FOUND", "mine-1")
    assert caught.value.initial_metadata()["x-request-id"] == "mine-1"

    async with (
        start_cluster(tmp_path, gateway={"max_requests": 1}) as cluster,
        grpc.aio.insecure_channel(cluster.address) as channel,
        contextlib.aclosing(cluster.gateway.generate(ENDLESS)) as stream,
    ):
        await anext(stream)
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await api_pb2_grpc.InferenceServiceStub(channel).Search(api.SearchRequest(question="q"))
    assert details_of(caught.value)["RetryInfo"].retry_delay.ToMilliseconds() >= 100
    assert not caught.value.initial_metadata()  # Or gRPC's own retries would stop.


async def test_a_deadline_is_counted_as_one_and_a_cancellation_is_not(loaded, stub, logged):
    async def codes(count):
        await eventually(lambda: len(logged("a call ended")) == count)
        return logged("a call ended")[-1]["code"]

    with pytest.raises(grpc.aio.AioRpcError):
        [_ async for _ in stub.Generate(ENDLESS, timeout=0.3)]
    assert await codes(1) == "DEADLINE_EXCEEDED"
    async with AsyncClient(loaded.address) as client:
        with pytest.raises(DeadlineExceeded):
            await client.ask("q", max_tokens=9000, max_rounds=256, ignore_eos=True, timeout=0.3)
    assert await codes(2) == "DEADLINE_EXCEEDED"
    call = stub.Generate(ENDLESS, timeout=60)
    await call.read()
    call.cancel()
    assert await codes(3) == "CANCELLED" and logged("a call ended")[-1]["completion_tokens"]
