import asyncio
import os
import subprocess
import sys
import threading
import time

import pytest
import torch

from msa_core.engine.policy import PRIORITY_SECONDS, Policy
from msa_core.kernels.quantization import dequantize, quantize
from msa_core.kv import retention
from msa_core.kv.keys import Chain
from msa_core.kv.retention import Retention, Session
from msa_core.proto import node
from msa_core.runtime import worker as worker_module
from msa_core.runtime.memory import free_host_memory
from msa_core.runtime.worker import Worker
from tests.support.files import write


def test_keys_are_the_same_under_any_hash_seed():
    script = """
from msa_core.kv.keys import Chain, selections_digest
chain = Chain("bank")
chain.extend(range(40), 3)
print(chain.name(37).hex()[:12], selections_digest({3: list({5, 900, 17}), 2: [1]}, 3).hex()[:12])
"""
    printed = {
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, text=True)
        for seed in ("1", "2")
    }
    assert len(printed) == 1


def test_a_name_covers_the_bank_the_positions_and_every_token_up_to_it():
    def name(count=35, **fields):
        return Chain.of(node.Prompt(**{"token_ids": range(40), "first_position": 5} | fields)).name(count)

    changed = [name(token_ids=[99 if i == at else i for i in range(40)]) for at in (0, 16, 34)]
    others = [name(34), name(first_position=6), name(scope="a"), name(memory={"bank": {"uuid": "b"}})]
    assert len({name(), *changed, *others}) == 8 and name() == name(token_ids=[*range(35), 99])


def test_the_least_recently_used_goes_first_and_a_sessions_last_until_it_expires(monkeypatch):
    now = [0]
    order = Retention(lambda: now[0])
    for key in "abcde":
        order.rest(key)
    order.keep(Session("short", 5), "ab")
    order.keep(Session("long", 50), "bc")
    order.rest("d")
    assert order.evict() == "e"
    now[0] = 6
    order.rest("f")
    assert order.sessions == 1 and [order.evict() for _ in range(5)] == [*"dfabc"]
    assert order.end("long") == [*"bc"] and order.end("long") is None

    monkeypatch.setattr(retention, "MAX_SESSIONS", 3)
    for id in "12345":
        order.keep(Session(id, 1), id)
    assert order.sessions == 3


def test_a_low_priority_is_overtaken_only_for_a_while():
    def rank(priority, age):
        return Policy.PRIORITY.rank(node.Urgency(priority=priority, age_seconds=age))

    assert rank(0, 0) < rank(1, PRIORITY_SECONDS - 1) and rank(1, PRIORITY_SECONDS + 1) < rank(0, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_int8_is_within_half_a_step_of_each_row(dtype):
    torch.manual_seed(0)
    kv = (torch.randn(9, 2, 3, 32) * torch.logspace(-3, 3, 9).view(-1, 1, 1, 1)).to(dtype)
    kv[4, 0] = 0
    rows = quantize(kv)
    assert rows.shape == (9, 2, 3, 36) and rows.dtype == torch.int8
    error = (dequantize(rows, torch.float32) - kv.float()).abs()
    assert (error <= kv.float().abs().amax(-1, keepdim=True) / 253).all()


@pytest.mark.parametrize(("limit", "free"), [("max", 8 << 20), ("3000000", 2_000_000), (str(1 << 40), 8 << 20)])
def test_free_memory_heeds_a_containers_limit(limit, free, tmp_path):
    write(tmp_path / "proc/meminfo", "MemTotal: 99999 kB\nMemAvailable:    8192 kB\nHugePages_Total: 0\n")
    write(tmp_path / "sys/fs/cgroup/memory.max", limit + "\n")
    write(tmp_path / "sys/fs/cgroup/memory.stat", "anon 1000000\nfile 500\n")
    assert free_host_memory(root=tmp_path) == free


async def test_a_background_job_lets_others_in_where_it_pauses_and_is_not_starved(monkeypatch):
    monkeypatch.setattr(worker_module, "_PATIENCE_SECONDS", 0.05)
    worker, order, began, queued = Worker(), [], asyncio.Event(), threading.Event()
    loop = asyncio.get_running_loop()

    def long_job():
        loop.call_soon_threadsafe(began.set)
        assert queued.wait(20)
        for part in range(3):
            worker.pause()
            order.append(f"part {part}")

    background = asyncio.create_task(worker.run_in_background(long_job))
    await began.wait()
    jobs = asyncio.gather(*(worker.run(lambda: order.append(time.sleep(0.02))) for _ in range(20)))
    await asyncio.sleep(0)
    queued.set()
    await asyncio.gather(background, jobs)
    worker.close()
    assert order[0] is None and order[-1] is None and worker.yields == 3
