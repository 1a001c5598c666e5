"""Signals to real processes."""

import asyncio
import contextlib
import signal

import pytest

from benchmarks import chaos
from msa_core.errors import Unavailable
from msa_core.proto import api
from msa_server.client.connection import connect
from tests.support import tiny
from tests.support.cluster import eventually
from tests.support.command import daemon
from tests.support.transports import TRANSPORTS

pytestmark = pytest.mark.long

MODEL = ("--model", tiny.MODEL)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_no_client_notices_a_node_being_killed_frozen_or_terminated(transport):
    frozen = [(role, signal.SIGSTOP) for role in ("decode", "memory")]
    figures = chaos.run(100, chaos.FAULTS[:3] + frozen, transport)
    assert (figures["wrong"], figures["failed"], figures["hung"]) == (0, 0, 0)
    assert figures["right"] > 50 and figures["cancelled"] and figures["moves"]


async def test_a_stream_finishes_or_fails_when_its_only_node_or_its_gateway_is_told_to_go(tmp_path, monkeypatch):
    monkeypatch.setattr("msa_server.client.connection.SILENCE_SECONDS", 3)

    async def stream(client, tokens, process, number):
        """Returns how many tokens came before the completion."""
        request = api.GenerateRequest(text="Once", stopping={"max_tokens": tokens, "ignore_eos": True})
        async with contextlib.aclosing(client.generate(request)) as events:
            await anext(events)
            process.send_signal(number)
            return len([event async for event in events][-1].completion.token_ids)

    async def ready():
        return (await client.status(api.StatusRequest())).ready

    with contextlib.ExitStack() as stack:

        def start(name, *arguments, port=0):
            return stack.enter_context(daemon(tmp_path / name, *arguments, port=port))

        roles = {"memory": ["--data", tmp_path], "prefill": MODEL, "decode": MODEL}
        nodes = {role: start(role, "node", role, *flags) for role, flags in roles.items()}
        flags = ("gateway", *MODEL, "--data", tmp_path, "--nodes", ",".join(node.address for node in nodes.values()))
        patient, hasty = start("patient", *flags), start("hasty", *flags, "--drain-seconds=0.2")

        async with connect(patient.address) as client:
            assert await stream(client, 300, nodes["decode"].process, signal.SIGTERM) == 300
            assert nodes["decode"].process.wait(20) == 0 and not await ready()
            start("again", "node", "decode", *MODEL, port=nodes["decode"].address.rpartition(":")[2])
            await eventually(ready, 100)
            assert await stream(client, 300, patient.process, signal.SIGTERM) == 300 and patient.process.wait(20) == 0

        async with connect(hasty.address) as client:
            await eventually(ready)
            with pytest.raises(Unavailable):
                await asyncio.wait_for(stream(client, 30_000, hasty.process, signal.SIGSTOP), 30)
            hasty.process.send_signal(signal.SIGCONT)
            await asyncio.sleep(1.5)
            with pytest.raises(Unavailable):
                await stream(client, 30_000, hasty.process, signal.SIGTERM)
