"""Banks as releases stored them. `python -m tests.support.stored NAME` adds one in today's formats."""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

import pytest

from msa_core.proto import api
from tests.support import tiny
from tests.support.cluster import compact, delete, listed, put, search, snapshot, start_cluster

ROOT = tiny.ROOT.parent / "stored"
QUESTION = "Who built the Tarn bridge?"
# This was adapted on a checkpoint of the type qwen3 with an msa_config, which is now served as native.
ADAPTED_ON_NATIVE = ("format-2-adapted",)
# These had a fitted router, so they are encoded again, and score otherwise.
FITTED = tuple(f"format-{version}-adapted" for version in (2, 3, 4))


def checkpoint(name, scratch):
    """That of the bank in the folder `name`."""
    kind = name.rpartition("-")[2]
    if name in ADAPTED_ON_NATIVE:
        opened = tiny.variant(scratch / "model", model_type="qwen3")
    else:
        opened = tiny.checkpoint() if kind == "native" else tiny.ordinary(scratch / "model")
    opened.name = f"tiny-{kind}"
    return opened


async def contents(client):
    hits = await search(client, QUESTION, limit=100, routing={"rerank": False})
    return {
        "documents": [*map(list, (await listed(client)).items())],
        "hits": [[h.id, h.number, h.score] for h in hits],
    }


async def assert_holds(client, folder):
    expected, found = json.loads((folder / "expected.json").read_text()), await contents(client)
    assert found["documents"] == expected["documents"]
    if folder.name in FITTED:
        assert sorted(hit[:2] for hit in found["hits"]) == sorted(hit[:2] for hit in expected["hits"])
        return
    assert found["hits"] == [[id, number, pytest.approx(score, abs=1e-3)] for id, number, score in expected["hits"]]


async def store(folder, model):
    encoders = tiny.ENCODERS | {"encoder": os.path.relpath(tiny.ENCODER)}  # Tests run from the project's root.
    async with start_cluster(folder, model, shards=2, grpc=False, gateway={"encoders": encoders}) as cluster:
        await put(cluster.api, {i: (text, {"n": i}) for i, text in enumerate(tiny.CORPUS[22:28])}, passage_tokens=32)
        await put(cluster.api, {"1": "Replaced, with \0 and 雾."})
        await compact(cluster.api)
        await cluster.api.add_shard(api.AddShardRequest())
        await delete(cluster.api, "2")
        (folder / "bank.snapshot").write_bytes(await snapshot(cluster.api))
        (folder / "expected.json").write_text(json.dumps(await contents(cluster.api)) + "\n")
    for lock in folder.rglob("lock"):
        lock.unlink()


if __name__ == "__main__":
    for kind in ("native", "adapted"):
        with tempfile.TemporaryDirectory() as scratch:
            name = f"{sys.argv[1]}-{kind}"
            asyncio.run(store(ROOT / name, checkpoint(name, Path(scratch))))
