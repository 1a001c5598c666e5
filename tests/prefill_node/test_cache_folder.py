"""The cache tier in a folder."""

import asyncio
import os
import shutil

import pytest
import torch

from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_core.settings import NodeSettings
from msa_server.gateway.nodes.requests import Prompt
from prefill_node.shared_cache.folder_place import EXPIRY_SECONDS, FolderPlace
from prefill_node.shared_cache.store import open_place
from tests.support import tiny
from tests.support.cluster import ask, put, start_cluster, stats
from tests.support.steps import greedy

PROMPT = Prompt(range(5, 105))


def starting(folder, **settings):
    return start_cluster(folder, grpc=False, one_engine=True, shared_cache=str(folder / "kv"), **settings)


def values(folder):
    return sorted(folder.rglob("*.kv"))


@pytest.mark.parametrize("damage", [None, "garbled", "cut short", "removed"])
async def test_a_restart_keeps_warm_prefixes_and_damage_costs_only_time(damage, tmp_path):
    async with starting(tmp_path) as cluster:
        expected = await greedy(cluster.gateway, PROMPT, 5)
    assert len(values(tmp_path)) == 6
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "kv", *(tmp_path / "kv").rglob("*")))

    async with starting(tmp_path) as cluster:
        if damage == "removed":
            shutil.rmtree(tmp_path / "kv")
        for path in values(tmp_path) if damage else ():
            path.write_bytes(path.read_bytes()[:-1] + b"x" * (damage == "garbled"))
        for hits in (0 if damage else 96 * 4, 96 * 4):  # The second finds what the first has written again.
            before = (await stats(cluster.api)).prefill.shared_cache_hits
            torch.testing.assert_close(await greedy(cluster.gateway, PROMPT, 5), expected, **tiny.TOLERANCE)
            assert (await stats(cluster.api)).prefill.shared_cache_hits - before == hits
            await cluster.prefill[0].flush()
            await cluster.prefill[0].engine.reset_cache()


async def test_a_deleted_banks_kv_leaves_it_and_other_files_stay(tmp_path):
    async with starting(tmp_path, corpus=tiny.CORPUS) as cluster:
        (notes := tmp_path / "kv" / "notes.txt").write_text("mine")
        await put(cluster.api, tiny.CORPUS, "doomed")
        for bank in ("default", "doomed"):
            await ask(cluster.api, tiny.CASES[13]["question"], bank=bank)
        await cluster.prefill[0].flush()
        both = len(values(tmp_path))
        await cluster.api.delete_bank(api.DeleteBankRequest(name="doomed"))
        assert 2 * len(values(tmp_path)) == both > 0
        await cluster.api.reset_cache(api.ResetCacheRequest())
    assert not values(tmp_path) and notes.read_text() == "mine"


async def test_nodes_that_share_it_keep_to_its_limit_and_drop_what_was_used_longest_ago(tmp_path):
    places = [FolderPlace(tmp_path, 10_000) for _ in range(2)]
    await places[0].put("kept", b"k" * 1000)
    for turn in range(15):
        await asyncio.gather(*(place.put(f"{turn}:{n}", b"x" * 1000) for n, place in enumerate(places)))
        assert sum(path.stat().st_size for path in values(tmp_path)) <= 10_000
        await asyncio.sleep(0.01)  # For the files' times to differ.
        assert await places[1].get(["kept"]) == [b"k" * 1000]
    await places[0].put("too large", b"x" * 10_001)
    assert await places[0].get(["0:0", "14:1", "too large"]) == [None, b"x" * 1000, None]

    FolderPlace(tmp_path, 3000)
    [old, *others] = values(tmp_path)
    os.utime(old, (0, old.stat().st_mtime - EXPIRY_SECONDS - 1))
    FolderPlace(tmp_path, 3000)
    assert values(tmp_path) == others and len(others) == 2


def test_what_can_be_no_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InvalidArgument, match="can't keep the shared cache in"):
        open_place(NodeSettings(shared_cache=str(tmp_path / "file")))
    for location in ("localhost:6379", "cache.internal:6379/0", "http://cache"):
        with pytest.raises(InvalidArgument, match="a folder, or a URL such as redis://"):
            open_place(NodeSettings(shared_cache=location))
