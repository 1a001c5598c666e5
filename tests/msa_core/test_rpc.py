import asyncio
import socket
from itertools import repeat

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from msa_core import errors
from msa_core.proto import api, api_pb2_grpc, node
from msa_core.rpc.peers import Peers
from msa_core.rpc.server import Server
from msa_core.runtime.tasks import stream_of
from msa_core.runtime.worker import Worker
from tests.support.cluster import behind_port


class Failing:
    profile = None

    async def info(self, request):
        raise self.error

    evict = info


@pytest.mark.parametrize(
    ("raised", "kind", "text"),
    [
        (errors.Abandoned("é\n雾"), errors.Abandoned, "é\n雾"),
        (errors.NotFound("雾" * 50_000), errors.NotFound, "雾雾"),
        (KeyError("bug"), errors.MsaError, "KeyError: 'bug'"),
    ],
)
async def test_an_error_keeps_its_kind_and_text_over_the_wire(raised, kind, text):
    service, peers = Failing(), Peers()
    service.error = raised
    async with behind_port(service) as address:
        with pytest.raises(errors.MsaError) as caught:
            await peers.node(address).info(node.InfoRequest())
    await peers.aclose()
    assert type(caught.value) is kind and text in str(caught.value)


@pytest.mark.parametrize("size", [1, 1 << 10, 1 << 20])
async def test_a_refusal_reaches_a_client_that_is_still_sending(loaded, size):
    for _ in range(30):
        with pytest.raises(errors.InvalidArgument, match="isn't a snapshot"):
            await loaded.api.restore_bank(stream_of(repeat(api.RestoreBankRequest(data=bytes(size)), 100_000)))


async def test_a_busy_port_is_refused_whoever_holds_it(loaded):
    with socket.create_server(("127.0.0.1", 0)) as other:
        for port in (other.getsockname()[1], int(loaded.address.rpartition(":")[2])):
            with pytest.raises(errors.Unavailable, match=rf"port {port} .*in use"):
                Server("127.0.0.1", port)


async def test_a_stock_client_gets_health_reflection_and_answers(loaded):
    async with grpc.aio.insecure_channel(loaded.address) as channel:
        health = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.SERVING

        queries = [{"list_services": ""}, {"file_containing_symbol": "msa.v1.InferenceService"}]
        call = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            iter(reflection_pb2.ServerReflectionRequest(**query) for query in queries)
        )
        listing, file = [response async for response in call]
        assert "msa.v1.DocumentService" in [service.name for service in listing.list_services_response.service]
        assert file.file_descriptor_response.file_descriptor_proto

        stub = api_pb2_grpc.InferenceServiceStub(channel)
        events = [event async for event in stub.Ask(api.AskRequest(question="Who built the Tarn bridge?"))]
        assert events[-1].answer.text == "Orla Venn"
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await stub.Search(api.SearchRequest())
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


async def test_background_work_yields_to_a_run_of_foreground_jobs():
    worker, order = Worker(), []

    async def foreground():
        for step in range(20):
            await worker.run(order.append, step)

    await asyncio.gather(foreground(), worker.run_in_background(order.append, "background"))
    worker.close()
    assert order == [*range(20), "background"]
