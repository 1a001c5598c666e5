"""Faults during a bulk load, with every role in a process of its own."""

import asyncio
import contextlib
import os
import random
import resource
from itertools import count, cycle, islice

import pytest

from msa_core.errors import MsaError
from msa_core.proto import api
from msa_server.client.connection import connect
from tests.support import tiny
from tests.support.cluster import bank_status, compact, eventually, listed, put, search
from tests.support.command import daemon
from tests.support.segments import DAMAGES, assert_agree, segments

# The damages come with a kill. "a" and "b" are the replicas.
FAULTS = [
    ("gateway", "killed"),
    ("b", "flipped"),
    ("gateway", "full"),
    ("prefill", "killed"),
    ("a", "full"),
    ("a", "killed"),
    ("decode", "killed"),
    ("a", "truncated"),
]
ROUNDS = int(os.environ.get("CRASH_ROUNDS", "5"))


@contextlib.contextmanager
def full_disk(pid):
    """From here on, the kernel fails the process's every write past a file's first kilobyte."""
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (1024, limits[1]))
    yield
    resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.long
@pytest.mark.timeout(300 + 60 * ROUNDS)
async def test_every_acknowledged_write_survives_once_and_replicas_agree(tmp_path, catalog):
    chance, serial, model = random.Random(0), count(), ("--model", tiny.MODEL)
    commands = {
        "a": ("node", "memory", "--data", tmp_path / "a", "--threads=1"),
        "b": ("node", "memory", "--data", tmp_path / "b", "--threads=1"),
        "prefill": ("node", "prefill", *model, "--threads=1"),
        "decode": ("node", "decode", *model, "--threads=1"),
    }
    # What each document may hold: its last acknowledged text, or one sent later.
    allowed, acknowledged = {}, set()

    async def write_until_failure(client):
        for _ in range(1000):
            texts = {str(chance.randrange(300)): f"{chance.choice(tiny.CORPUS)} {next(serial)}" for _ in range(25)}
            for id, text in texts.items():
                allowed.setdefault(id, set()).add(text)
            try:
                await put(client, texts, background=chance.random() < 0.7)
            except MsaError:
                return
            allowed.update({id: {text} for id, text in texts.items()})
            acknowledged.update(texts)

    async def settle(client):
        async with asyncio.timeout(60):
            while True:
                with contextlib.suppress(MsaError):
                    if all(node.healthy for node in (await client.status(api.StatusRequest())).nodes):
                        return await put(client, {"last": str(next(serial))})
                await asyncio.sleep(0.1)

    with contextlib.ExitStack() as stack:

        def start(role, port=0):
            return stack.enter_context(daemon(tmp_path / f"log-{next(serial)}", *commands[role], port=port))

        roles = {role: start(role) for role in commands}
        nodes = ",".join(role.address for role in roles.values())
        place = ("--catalog", catalog) if catalog else ("--data", tmp_path)
        commands["gateway"] = ("gateway", *model, *place, "--nodes", nodes)
        roles["gateway"] = start("gateway")

        async with connect(roles["gateway"].address) as client:
            for role, fault in islice(cycle(FAULTS), ROUNDS):
                await settle(client)
                writing = asyncio.create_task(write_until_failure(client))
                await asyncio.sleep(chance.uniform(0.2, 1))
                process, port = roles[role].process, roles[role].address.rpartition(":")[2]
                with full_disk(process.pid) if fault == "full" else contextlib.nullcontext(process.kill()):
                    await asyncio.sleep(1 if fault == "full" else 0.3)
                    writing.cancel()
                    await asyncio.wait([writing])
                if fault != "full":
                    process.wait()
                    if fault in DAMAGES:
                        DAMAGES[fault](chance.choice(segments(tmp_path / role)))
                    roles[role] = start(role, port)
                    roles[role].wait_for("Serving gRPC")

            async def level():
                await settle(client)
                return not (await bank_status(client)).lagging_replicas

            await eventually(level, 60)
            await compact(client)
            documents, hits = await listed(client), await search(client, "anything", limit=1000)

    assert len(acknowledged) > 20 and acknowledged <= documents.keys()
    assert all(text in allowed[id] for id, text in documents.items() if id != "last")
    assert sorted((hit.id, hit.text) for hit in hits) == sorted(documents.items())
    assert_agree([tmp_path / "a", tmp_path / "b"], {hit.number for hit in hits})
