"""SIGKILL during a bulk load, with every role in a process of its own."""

import asyncio
import contextlib
import os
import random
from itertools import count, cycle

import pytest
import torch

from memory_node.segment import map_segment, verify_segment
from msa_core.errors import MsaError
from msa_core.proto import api
from msa_server.client import connect
from tests.support import tiny
from tests.support.cluster import put, search
from tests.support.command import daemon

ROUNDS = int(os.environ.get("CRASH_ROUNDS", "3"))


def stored(replica):
    """Each passage's routing keys, and the removed numbers. Nothing may be there twice."""
    keys, removed = {}, []
    for path in sorted(replica.rglob("*.segment")):
        verify_segment(path)
        segment = map_segment(path)
        rows = segment.keys.split([a.chunks for a in segment.additions], 1) if segment.additions else []
        for addition, own in zip(segment.additions, rows, strict=True):
            assert addition.number not in keys
            keys[addition.number] = own
        removed += [removal.number for removal in segment.removals]
    return keys, sorted(removed)


@pytest.mark.timeout(120 + 60 * ROUNDS)
async def test_every_acknowledged_write_survives_once_and_replicas_agree(tmp_path):
    chance, serial, model = random.Random(0), count(), ("--model", tiny.MODEL)
    commands = {
        "a": ("node", "memory", "--data", tmp_path / "a", "--threads=1"),
        "b": ("node", "memory", "--data", tmp_path / "b", "--threads=1"),
        "prefill": ("node", "prefill", *model, "--threads=1"),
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
        commands["gateway"] = ("gateway", *model, "--data", tmp_path, "--nodes", nodes)
        roles["gateway"] = start("gateway")

        async with connect(roles["gateway"].address) as client:
            for _, role in zip(range(ROUNDS), cycle(["a", "prefill", "gateway", "b"]), strict=False):
                await settle(client)
                writing = asyncio.create_task(write_until_failure(client))
                await asyncio.sleep(chance.uniform(0.2, 1))
                port = roles[role].address.rpartition(":")[2]
                roles[role].process.kill()
                await asyncio.sleep(0.3)
                writing.cancel()
                await asyncio.wait([writing])
                roles[role].process.wait()
                roles[role] = start(role, port)
                roles[role].wait_for("Serving gRPC")

            await settle(client)
            documents = {
                d.id: d.text async for page in client.list_documents(api.ListDocumentsRequest()) for d in page.documents
            }
            hits = await search(client, "anything", limit=1000)

    assert len(acknowledged) > 20 and acknowledged <= documents.keys()
    assert all(text in allowed[id] for id, text in documents.items() if id != "last")
    assert sorted((hit.id, hit.text) for hit in hits) == sorted(documents.items())
    (keys, removed), (other_keys, other_removed) = stored(tmp_path / "a"), stored(tmp_path / "b")
    torch.testing.assert_close(keys, other_keys, **tiny.TOLERANCE)
    assert removed == other_removed and keys.keys() - set(removed) == {hit.number for hit in hits}
