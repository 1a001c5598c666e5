"""Ranks that others start: each in a process tree of its own, with its own copy of the model and no file in common."""

import asyncio
import contextlib
import os
import shutil
import subprocess

import psutil
import pytest

from msa_core.distributed.meeting import LOOPBACK, Meeting
from msa_core.errors import InvalidArgument, Unavailable
from msa_core.proto import api
from msa_core.rpc.peers import Peers
from msa_core.rpc.tls import Tls, TlsFiles
from msa_server.gateway.app import open_gateway
from msa_server.gateway.settings import GatewaySettings
from msa_server.launcher.lines import answer_all, call_first
from msa_server.launcher.rank import file_store
from msa_server.launcher.site import Site
from msa_server.launcher.torchrun import World
from tests.support import tiny
from tests.support.cluster import ask, put
from tests.support.command import COMMAND, Daemon, daemon
from tests.support.programs import free_ports
from tests.support.reference import ROUNDS, assert_every_steps_logits

VARIABLES = {"WORLD_SIZE": "2", "RANK": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


@contextlib.contextmanager
def host(home, command, **variables):
    shutil.copytree(tiny.MODEL, home / "model")
    own = dict.fromkeys(("HOME", "TMPDIR", "MSA_CACHE_DIR", "XDG_DATA_HOME"), str(home))
    with (home / "log").open("w") as log:
        environment = os.environ | own | variables | {"MSA_MODEL": "./model", "MSA_KV_TOKENS": "32768"}
        process = subprocess.Popen(command, cwd=home, env=environment, stderr=log, start_new_session=True)
    try:
        yield Daemon(process, home / "log")
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()


def two_hosts(stack, folder, role, *flags, second=()):
    [port], hosts = free_ports(1), []
    for rank in range(2):
        command = [*COMMAND, "node", role, *flags, f"--host=127.0.0.{rank + 1}", *(second if rank else ())]
        variables = VARIABLES | {"RANK": str(rank), "MASTER_PORT": str(port)}
        hosts.append(stack.enter_context(host(folder / f"{role}-{rank}", command, **variables)))
    return hosts


@pytest.mark.long
async def test_the_references_transcripts_and_every_steps_logits_are_unchanged(tmp_path, monkeypatch):
    monkeypatch.setenv("MSA_NODE_SECRET", "s")
    async with contextlib.AsyncExitStack() as stack:
        prefill = two_hosts(stack, tmp_path, "prefill", "--tp=2", "--kv-transport=grpc")
        decode = two_hosts(stack, tmp_path, "decode", "--pp=2")
        memory = stack.enter_context(daemon(tmp_path / "log", "node", "memory", "--data", tmp_path))
        addresses = await asyncio.to_thread(lambda: [each.address for each in (memory, prefill[0], decode[0])])
        peers = await stack.enter_async_context(contextlib.aclosing(Peers(secret="s")))
        opening = open_gateway(tiny.checkpoint(), GatewaySettings(tmp_path / "catalog"), peers, addresses)
        gateway = await stack.enter_async_context(opening)
        await put(gateway, tiny.CORPUS)
        answers = await asyncio.gather(*(ask(gateway, case["question"]) for case in tiny.CASES))
        assert [answer.transcript for answer in answers] == [case["transcript"] for case in tiny.CASES]
        await asyncio.gather(*(assert_every_steps_logits(gateway, *entry) for entry in ROUNDS))
        assert (await gateway.status(api.StatusRequest())).nodes[-1].kv_transport == "grpc"

        # The second decode rank has pulled from the second prefill rank, and not through the first.
        reached = {each.raddr.ip for each in psutil.Process(decode[1].process.pid).net_connections() if each.raddr}
        assert any(ip.endswith("127.0.0.2") for ip in reached)

        prefill[0].process.terminate()
        decode[1].process.kill()
        assert [each.process.wait(30) for each in (*prefill, decode[0])] == [0, 0, 1]
        assert "rank 1 has gone" in decode[0].log.read_text()


@pytest.mark.long
def test_ranks_that_differ_are_refused_by_name(tmp_path):
    with contextlib.ExitStack() as stack:
        first, second = two_hosts(stack, tmp_path, "decode", "--tp=2", second=["--block-size=32"])
        assert first.process.wait(100) == 1 and second.process.wait(30) == 1
        assert "rank 1 differs from rank 0 in its block size: 32 against 16" in first.log.read_text()


async def test_only_those_who_know_the_secret_get_a_line(tmp_path):
    def meeting(rank, secret):
        return Meeting(file_store(str(tmp_path / "meeting")), rank, 2, LOOPBACK, secret)

    answering = asyncio.create_task(asyncio.to_thread(answer_all, meeting(0, "ours"), lambda missing: None))
    with pytest.raises(Unavailable, match="the same --node-secret"):
        await asyncio.to_thread(call_first, meeting(1, "theirs"))
    (await asyncio.to_thread(call_first, meeting(1, "ours"))).say("hello")
    assert next((await answering)[0].hear()) == ["hello"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"WORLD_SIZE": "4"}, "WORLD_SIZE is 4, but --tp times --pp is 2"),
        ({"RANK": "2"}, "RANK must be below"),
        ({"RANK": "-1"}, "RANK must be a whole number"),
        ({"MASTER_PORT": ""}, "MASTER_PORT must be"),
        ({"MASTER_ADDR": ""}, "MASTER_ADDR must name"),
    ],
)
def test_variables_that_make_no_world_are_refused(changes, cause):
    assert World.from_variables({}, 2) is World.from_variables({"WORLD_SIZE": "1"}, 2) is None
    with pytest.raises(InvalidArgument, match=cause):
        World.from_variables(VARIABLES | changes, 2)


def test_ranks_leave_their_host_in_clear_or_unknown_to_each_other_only_if_the_operator_asks():
    secure = Site(tls=Tls(TlsFiles()), secret="s")
    with pytest.raises(InvalidArgument, match="--cleartext-ranks"):
        secure.require_consent(cleartext=False, insecure=True)
    with pytest.raises(InvalidArgument, match="--node-secret"):
        Site().require_consent(cleartext=True, insecure=False)
    secure.require_consent(cleartext=True, insecure=False)
