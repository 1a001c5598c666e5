"""Faults in a cluster of real processes."""

import asyncio
import contextlib
import signal

import pytest

from benchmarks.chaos.faults import CatalogRestart, Link, Signal
from benchmarks.chaos.ledger import Ledger, text_of
from benchmarks.chaos.network import Damage
from benchmarks.chaos.run import run
from msa_core.errors import Unavailable
from msa_core.proto import api
from msa_server.client.connection import connect
from tests.support import tiny
from tests.support.cluster import eventually
from tests.support.command import daemon
from tests.support.transports import TRANSPORTS

MODEL = ("--model", tiny.MODEL)
# By transport. Between them they have every role, signal, link and damage.
FAULTS = {
    "grpc": [
        Signal("decode", signal.SIGKILL),
        Signal("memory", signal.SIGSTOP),
        Link("decode", "prefill", Damage.CUT),
        Link("gateway", "memory", Damage.SILENCE),
        CatalogRestart(),
    ],
    "shared": [
        Signal("prefill", signal.SIGSTOP),
        Signal("memory", signal.SIGKILL),
        Link("decode", "prefill", Damage.RESET),
        Link("gateway", "decode", Damage.CUT_FROM),
        Link("gateway", "prefill", Damage.DELAY),
    ],
    "nixl": [
        Signal("prefill", signal.SIGKILL),
        Signal("decode", signal.SIGTERM),
        Signal("gateway", signal.SIGKILL),
        Link("prefill", "memory", Damage.CUT_TO),
    ],
}


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_no_reader_or_writer_is_failed_by_a_fault_of_a_node_a_link_a_gateway_or_the_catalog(transport, postgres):
    figures = await run(200, FAULTS[transport], transport)
    assert (figures["wrong"], figures["failed"], figures["hung"]) == (0, 0, 0)
    assert all(figures[name] for name in ("whole_answer", "search_ledger", "replace", "delete", "cancelled"))


def test_the_ledger_notices_a_lost_write_a_half_seen_one_and_a_deleted_document():
    ledger = Ledger(["a"])
    before = ledger.moment()
    for deletes in (False, False):
        ledger.begin("a", deletes)
        ledger.acknowledge("a")
    first, second = (text_of("a", edition) for edition in (1, 2))
    assert not any(ledger.fault_in_whole(before, [("a", text)]) for text in ("", first, second))
    assert all(
        ledger.fault_in_whole(ledger.moment(), [("a", text)]) for text in ("", first, second[:30], first + second)
    )
    ledger.begin("a", deletes=True)
    assert not ledger.fault_in_mention(ledger.moment(), ["a"])
    ledger.acknowledge("a")
    assert ledger.fault_in_mention(ledger.moment(), ["a"])


@pytest.mark.long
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
