"""The command line, with real processes."""

import contextlib
import json
import os
import pickle
import pty
import re
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request

import pytest

from msa_server.cli.app import build
from tests.support import tiny
from tests.support.command import COMMAND, assert_all_end, daemon, msa, msa_json
from tests.support.files import pdf, write

MODEL = ("--model", tiny.MODEL)
CLUSTER = ("serve", *MODEL, "--memory=2", "--prefill=1", "--decode=1")
QUESTION = tiny.CASES[0]["question"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with daemon(
        folder / "log", *CLUSTER, "--data", folder, "--corpus", tiny.CORPUS_FILE, "--http", "--http-port=0"
    ) as server:
        server.wait_for("Ready")
        yield server


def test_status_lists_a_process_per_node(server):
    [status] = msa_json("status", "--server", server.address)
    assert status["ready"] and status["banks"][0]["documents"] == 40
    assert sorted(node["role"] for node in status["nodes"]) == ["decode", "gateway", "memory", "memory", "prefill"]
    assert {node["pid"] for node in status["nodes"]} == {server.process.pid, *(child.pid for child in server.children)}
    assert all(node["healthy"] and node["kv_blocks_in_use"] == 0 for node in status["nodes"])
    assert all(child.nice() > os.nice(0) and os.getsid(child.pid) == os.getsid(0) for child in server.children)
    assert "shard 1" in msa("status", MSA_SERVER=server.address).stdout
    with urllib.request.urlopen(f"http://127.0.0.1:{server.wait_for(r'HTTP on port ([0-9]+)')[1]}/health") as response:
        assert json.load(response) == {"ready": True}


def test_ask_prints_a_line_per_question_in_order(server):
    answers = msa_json("ask", "--server", server.address, "--questions", tiny.ROOT / "questions.json")
    assert [answer["transcript"] for answer in answers] == [case["transcript"] for case in tiny.CASES]
    assert (answers[0]["answer"], answers[0]["finish_reason"], answers[11]["finish_reason"]) == (
        "Orla Venn",
        "stop",
        "no_answer",
    )
    assert answers[0]["citations"] == [
        {"id": "26", "number": 26, "text": tiny.CORPUS[26], "span": {"start": 0, "end": 32}}
    ]
    assert answers[0]["rounds"][0]["routing"]["2"][0] == {"number": 26, "score": pytest.approx(5.459, abs=1e-3)}


def test_ask_prints_the_answer_and_its_sources_for_people(server):
    assert msa("ask", "--server", server.address, QUESTION).stdout == f"Orla Venn\n  [26] 26: {tiny.CORPUS[26]}\n"


def test_explain_prints_rounds_selections_and_timings(server):
    printed = msa("ask", "--explain", "--server", server.address, QUESTION).stdout
    assert re.search(r"Round 2: routing \d.*prefill \d.*decode \d", printed) and "in all, first token after" in printed
    assert re.search(r"^26 +26 +2-3 +[\d.]+ +yes", printed, re.MULTILINE)
    [answer] = msa_json("ask", "--explain", "--server", server.address, QUESTION)
    assert answer["rounds"][0]["routing"]["2"][0]["id"] == "26" and answer["rounds"][0]["timings"]["decode_seconds"]


def test_chat_remembers_forgets_and_outlives_ctrl_c(server):
    def reply(keys):
        """What is printed until the next prompt."""
        os.write(terminal, keys.encode())
        printed = b""
        while not printed.endswith(b"\n> "):
            assert select.select([terminal], [], [], 60)[0], printed
            printed += re.sub(rb"\x1b\[[?0-9]*[a-z]", b"", os.read(terminal, 4096))
        return printed.decode()

    def tokens_in(question):
        return int(re.search(r"(\d+) tokens in", reply(f"{question}\n"))[1])

    terminal, own = pty.openpty()
    command = [*COMMAND, "chat", "--server", server.address, "--max-rounds=1", "--max-tokens=20"]
    with subprocess.Popen(command, stdin=own, stdout=own, stderr=own) as chat:
        try:
            assert "/clear" in reply("") and "[26]" in reply(f"{QUESTION}\n")
            reply("/explain\n")
            remembering = tokens_in(QUESTION)
            reply("/clear\n")
            assert tokens_in(QUESTION) < remembering

            server.process.send_signal(signal.SIGSTOP)
            threading.Timer(0.5, chat.send_signal, [signal.SIGINT]).start()
            assert "(stopped)" in reply("anything\n")
            server.process.send_signal(signal.SIGCONT)
            assert "[26]" in reply("/clear\n") + reply(f"{QUESTION}\n")
            os.write(terminal, b"/quit\n")
            assert chat.wait(20) == 0
        finally:
            server.process.send_signal(signal.SIGCONT)
            chat.kill()
            os.close(own)
            os.close(terminal)


def test_a_terminal_that_lacks_a_character_gets_an_escape(server):
    for command in (["ask", tiny.CASES[4]["question"]], ["search", tiny.CASES[4]["question"]], ["ls"]):
        assert "\\u96fe" in msa(*command, "--server", server.address, PYTHONIOENCODING="ascii").stdout


def test_routing_flags_reach_the_shards(server):
    [answer] = msa_json("ask", "--server", server.address, "--top-k=2", "--head-reduce=max", "--max-tokens=1", QUESTION)
    assert len(answer["rounds"][0]["routing"]["3"]) == 2 and answer["rounds"][0]["routing"]["2"][0]["score"] > 6
    [found] = msa_json("search", "--server", server.address, "--limit=3", QUESTION)
    assert len(found["hits"]) == 3 and found["hits"][0]["id"] == "26"


def test_eval_scores_retrieval_and_answers(server, tmp_path):
    cases = [
        {"question": QUESTION, "answers": ["Orla Venn"], "relevant": ["26"]},
        {"question": tiny.CASES[1]["question"], "answers": ["oil"], "relevant": ["0", "missing"]},
        {"question": "beyond the limit", "answers": ["x"], "relevant": ["x"]},
    ]
    (tmp_path / "q.json").write_text(json.dumps(cases))
    [report] = msa_json("eval", "--server", server.address, "--questions", tmp_path / "q.json", "--limit=2")
    assert report["recall"] == report["router_recall"] == dict.fromkeys(["1", "3", "5", "16"], 0.75)
    assert (report["contains"], report["f1"], report["exact_match"]) == (1, pytest.approx(5 / 6), 0.5)


def test_add_ls_and_rm_change_a_bank(server, tmp_path):
    target = ("--server", server.address, "--bank=mine")
    for owner in ("a", "b"):
        (tmp_path / owner / "notes").mkdir(parents=True)
        (tmp_path / owner / "notes" / "x.md").write_text(f"{owner} \x1b]0;title\x07 [red]")
    assert msa("add", *target, tmp_path / "a" / "notes").stdout == "1 document added, 0 replaced, 0 unchanged\n"
    clash = msa("add", *target, tmp_path / "b" / "notes", check=False)
    assert clash.returncode == 1 and "already holds the id: 'notes/x.md'" in clash.stderr
    assert msa_json("ls", *target) == [{"id": "notes/x.md", "text": "a \x1b]0;title\x07 [red]"}]
    assert "\x1b" not in msa("ls", *target).stdout + msa("search", *target, "x").stdout
    msa("rm", *target, "notes/x.md")
    assert msa_json("ls", *target) == []


def test_banks_are_created_listed_and_deleted(server, tmp_path):
    target = ("--server", server.address)
    assert msa_json("bank", "create", "brief", "--passage-tokens=9", *target)[0]["settings"]["passage_tokens"] == 9
    msa("add", "--bank=brief", *target, write(tmp_path / "a.md", tiny.CORPUS[22]))
    [bank] = [bank for bank in msa_json("bank", "ls", *target) if bank["name"] == "brief"]
    assert bank["documents"] == 1 and bank["passages"] > 5
    assert "holds 1 document; --force" in msa("bank", "rm", "brief", *target, check=False).stderr
    msa("bank", "rm", "brief", "--force", *target)
    assert "brief" not in msa("bank", "ls", *target).stdout


def test_metadata_comes_from_files_and_flags_and_filters_questions(server, tmp_path):
    target = ("--server", server.address, "--bank=labelled")
    files = {
        "a.csv": "id;Text;Year;other\nold;One;1999;x\nnew;Two;2024;y\n",
        "b.jsonl": '{"id": "own", "text": "Three", "metadata": {"team": "dev", "tags": ["p", "q"]}}',
    }
    for name, content in files.items():
        write(tmp_path / "in" / name, content)
    msa("add", *target, tmp_path / "in", "--metadata-column=year", "--metadata", "team=ops")
    [document] = msa_json("get", *target, "new")
    assert (document["text"], document["metadata"], document["numbers"]) == ("Two", {"team": "ops", "year": 2024}, [1])
    assert msa("get", *target, "old").stdout == "One\n"
    [found] = msa_json("search", *target, "--filter", "team=ops", "--filter", "year>=2020", "q")
    assert [(hit["id"], hit["metadata"]["year"]) for hit in found["hits"]] == [("new", 2024)]
    [answer] = msa_json("ask", *target, "--filter", '{"tags": "q"}', "--max-tokens=1", "q")
    assert [hit["number"] for hit in answer["rounds"][0]["routing"]["2"]] == [2]
    result = msa("add", *target, tmp_path / "in" / "a.csv", "--metadata-column=yaer", "--dry-run", check=False)
    assert result.returncode and 'has the metadata column "yaer"' in result.stderr


@pytest.mark.long
@pytest.mark.parametrize("layout", [(), ("--memory=1",)], ids=["one", "many"])
def test_a_bank_is_saved_restored_reindexed_compacted_and_moved(layout, tmp_path):
    with daemon(tmp_path / "log", "serve", *MODEL, *layout, "--data", tmp_path, "--corpus", tiny.CORPUS_FILE) as own:
        own.wait_for("Ready")
        target, file = ("--server", own.address), tmp_path / "bank.snapshot"
        assert msa_json("snapshot", *target, file)[0]["bytes"] == file.stat().st_size
        assert "--force overwrites" in msa("snapshot", *target, file, check=False).stderr
        assert msa_json("shard", "add", *target)[0] | {"chunks": 0} == {
            "shard": 1,
            "state": "active",
            "chunks": 0,
            "healthy_replicas": 1,
        }
        assert "drained" in msa("shard", "drain", "0", *target).stdout
        assert "'copy' is restored, with 40 documents" in msa("restore", *target, "--bank=copy", file).stdout
        assert msa_json("ask", *target, "--bank=copy", QUESTION)[0]["answer"] == "Orla Venn"
        assert msa_json("reindex", *target, "--passage-tokens=16")[0]["passages"] > 40
        assert msa_json("compact", *target)[0]["segments"] > 0
        children = own.children
    assert len(children) == 4 * len(layout)
    assert_all_end(children)

    other = ("--model", tiny.ordinary(tmp_path / "model").folder, "--data", tmp_path)
    assert [bank["router"] != "" for bank in msa_json("reindex", *other, "--all")] == [True, True]


def test_conversations_sessions_and_caches_are_reached_from_the_command_line(tmp_path):
    system = write(tmp_path / "system.txt", "\ufeff" + "Be brief, and never guess. " * 9 + "\r\n")
    flags = ("--kv-dtype=int8", "--scheduling=priority", "--step-tokens=32", "--kv-tokens=1024")
    stored = ("--data", tmp_path, "--corpus", tiny.CORPUS_FILE, "--cache-system-prompt", system)
    with daemon(tmp_path / "log", "serve", *MODEL, *stored, *flags) as own:
        own.wait_for("Ready")
        target, said = (
            ("--server", own.address),
            ("--system", "Be brief, and never guess. " * 9, "--turn=Hi", "--turn=Yes"),
        )
        [answer] = msa_json("ask", *target, *said, "--session=s", "--priority=-1", "--max-tokens=2", "Who?")
        assert "User: Hi\nAssistant: Yes\nUser: Who?" in answer["transcript"] and answer["usage"]["cached_tokens"] > 40
        [seen] = msa_json("cache", "stats", *target)
        kv_bytes, state_bytes = 4 * 2 * 2 * 36, 2 * 64 * 4
        assert seen["prefill"]["chunked_steps"]
        assert seen["decode"]["cache_capacity_bytes"] == 1024 * (kv_bytes + state_bytes)
        assert msa_json("cache", "evict", "s", *target) == [{"found": True}]
        assert "empty" in msa("cache", "reset", *target).stdout and "hit rate" in msa("cache", "stats", *target).stdout


def test_a_bad_file_is_reported_and_the_rest_load(server, tmp_path):
    target = ("--server", server.address, "--bank=mixed")
    write(tmp_path / "in" / "scan.pdf", pdf(""))
    write(tmp_path / "in" / "report.pdf", pdf("First page.", "Second page."))
    for name in ("a", "b"):
        write(tmp_path / f"{name}.csv", f"Key;Body\nsame;from {name}\n")
    paths = [tmp_path / name for name in ("nope", "in", "a.csv", "b.csv")]
    result = msa("add", *target, "--text-column=body", "--id-column=key", "--no-ocr", *paths, check=False)
    assert result.returncode == 1 and result.stdout.startswith("2 documents added")
    for cause in ("no file or folder", "probably a scan", "'same' is also in", "error: 3 inputs"):
        assert cause in result.stderr
    hits = sorted(msa_json("search", *target, "page")[0]["hits"], key=lambda hit: hit["number"])
    assert [(hit["text"].strip(), hit.get("page")) for hit in hits] == [
        ("First page.", 1),
        ("Second page.", 2),
        ("from a", None),
    ]
    assert "in/report.pdf, page 2: Second page." in msa("search", *target, "page").stdout


def test_standard_input_is_read_by_its_content(server):
    target = ("--server", server.address, "--bank=piped")
    for content in ('{"id": "a", "text": "one"}\n', "just words"):
        subprocess.run([*COMMAND, "add", *target, "-"], input=content.encode(), check=True, capture_output=True)
    assert msa_json("ls", *target) == [{"id": "a", "text": "one"}, {"id": "stdin", "text": "just words"}]


def test_sync_deletes_only_what_is_certainly_gone_from_its_own_folder(server, tmp_path):
    target, notes = ("--server", server.address, "--bank=synced"), tmp_path / "notes"

    def ids():
        return sorted(document["id"] for document in msa_json("ls", *target))

    for name in "abcd":
        write(notes / f"{name}.md", name)
    assert msa_json("add", *target, "--sync", "--dry-run", notes)[0]["added"] == 4
    assert "no bank" in msa("ls", *target, check=False).stderr
    msa("add", *target, notes, write(tmp_path / "other.md", "other"))
    before = ids()

    (notes / "a.md").unlink()
    write(notes / "b.md", bytes(100))
    write(notes / "c.md", "changed")
    preview = msa("add", *target, "--sync", "--dry-run", notes, check=False).stdout
    assert preview == "would delete notes/a.md\nDry run: 0 documents added, 1 replaced, 1 unchanged, 1 deleted\n"
    assert ids() == before
    assert "1 replaced, 1 unchanged, 1 deleted" in msa("add", *target, "--sync", notes, check=False).stdout
    assert ids() == before[1:]

    for path in list(notes.iterdir()):
        path.unlink()
    assert "3 of the 3 documents" in msa("add", *target, "--sync", notes, check=False).stderr and ids() == before[1:]
    msa("add", *target, "--sync", "--force", notes)
    assert ids() == ["other.md"]


def test_eval_reads_the_references_question_files(server, tmp_path):
    cases = [
        {"query": QUESTION, "reference_list": [reference], "answer": "Orla Venn"}
        for reference in (tiny.CORPUS[26], 26, "?")
    ]
    [report] = msa_json(
        "eval", "--server", server.address, "--questions", write(tmp_path / "q.pkl", pickle.dumps(cases))
    )
    assert (report["recall"]["1"], report["exact_match"]) == (pytest.approx(2 / 3), 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ask", "--server", "{server}", " "], "the question is empty"),
        (["ask", "--server", "{server}", "--bank=nope", "q"], "no bank 'nope'"),
        (["ask", "--server", "{server}", "why " * 20_000], "limit is 32768"),
        (["ask", "--server", "{server}", "--top-k=0", "q"], "--top-k"),
        (["ask", "--server", "{server}", "--select=a", "q"], "--select"),
        (["ask", "--server", "{server}", "\udcff"], "UTF-8"),
        (["ask", "--server", "{server}", "--questions=nope.json"], "no file nope.json"),
        (["add", "--server", "{server}", "nope"], "no file or folder nope"),
        (["ask", "--server", "127.0.0.1:{closed}", "q"], "can't reach 127.0.0.1:"),
        (["ask", "--model=./nope", "q"], "no model folder './nope'"),
        (["ask", "--filter=team", "q"], "--filter takes a test"),
        (["restore", "--server", "{server}", __file__], "isn't a snapshot"),
        (["snapshot", "--server", "{server}", "{tmp}/no/such/folder"], "can't write"),
        (["gateway", "--nodes=127.0.0.1:{closed}"], "needs a catalog"),
        (["eval", "--needles=9", "--questions=q.json"], "give one of"),
        (["eval", "--needles=9", "--judge-url=ftp://x", "--judge-model=m"], "--judge-url takes"),
        (["ask", "--wrong"], "--wrong"),
        (["serve", *MODEL, "--grpc-port={busy}"], "already in use"),
        (["serve", *MODEL, "--grpc-port=0", "--http", "--http-port={busy}"], "already in use"),
        (["node", "memory", "--data={tmp}", "--grpc-port={busy}"], "already in use"),
        (["ls", *MODEL, "--data={data}"], "another process is serving"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_an_error_is_one_line_that_names_the_cause(server, arguments, cause, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        names = {"busy": busy.getsockname()[1], "closed": closed.getsockname()[1], "tmp": tmp_path}
        result = msa(
            *(str(a).format(server=server.address, data=server.log.parent, **names) for a in arguments), check=False
        )
    assert result.returncode and not result.stdout
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1 and cause in result.stderr


def test_every_flag_is_also_a_variable():
    def flags(group):
        for command in getattr(group, "commands", {}).values():
            yield from flags(command)
            yield from ((p.opts[0], p.envvar) for p in command.params if p.opts[0].startswith("--"))

    variables = dict(flags(build()))
    assert variables["--kv-tokens"] == "MSA_KV_TOKENS" and variables["--json"] == "MSA_JSON" and all(variables.values())


def test_an_embedded_run_follows_its_corpus_and_encodes_only_what_changed(tmp_path):
    (notes := tmp_path / "notes").mkdir()
    for name in "abc":
        (notes / f"{name}.md").write_text(f"Note {name}")
    ordinary = ("--model", tiny.ordinary(tmp_path / "model").folder, "--corpus", notes)
    [found] = msa_json("search", *ordinary, "--encoder", tiny.ENCODER, "--reranker=none", "note")
    assert len(found["hits"]) == 3

    (notes / "a.md").unlink()
    (notes / "b.md").write_text("Changed")
    result = msa("search", "--corpus", notes, "--json", "note")  # The folder keeps its model and its encoders.
    assert "0 documents added, 1 replaced, 1 unchanged" in result.stderr
    assert {hit["id"]: hit["number"] for hit in json.loads(result.stdout)["hits"]} == {"notes/c.md": 2, "notes/b.md": 3}


@pytest.mark.parametrize("moment", ["starting", "serving"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.long
def test_no_process_outlives_the_launcher(number, moment, tmp_path):
    with daemon(tmp_path / "log", "serve", *MODEL, "--memory=1", "--data", tmp_path) as server:
        server.wait_for("Ready" if moment == "serving" else "Loading")
        while len(children := server.children) < 3:
            time.sleep(0.02)
        server.process.send_signal(number)
        assert server.process.wait(20) == (0 if number == signal.SIGINT else -number)
        assert_all_end(children)
    assert "Traceback" not in server.log.read_text()


@pytest.mark.long
def test_a_node_that_cannot_start_stops_the_cluster_and_says_why(tmp_path):
    result = msa(*CLUSTER, "--data", tmp_path, "--grpc-port=0", "--dtype=int4", check=False)
    assert result.returncode == 1 and "node can't start: the dtype must be" in result.stderr.splitlines()[-1]


@pytest.mark.long
def test_roles_started_one_by_one_form_a_cluster(tmp_path):
    with contextlib.ExitStack() as stack:
        roles = {"memory": ["--data", tmp_path], "prefill": MODEL, "decode": MODEL}
        nodes = [stack.enter_context(daemon(tmp_path / role, "node", role, *flags)) for role, flags in roles.items()]
        addresses = ",".join(node.address for node in nodes)
        gateway = stack.enter_context(
            daemon(tmp_path / "log", "gateway", *MODEL, "--data", tmp_path, "--nodes", addresses)
        )
        msa("add", "--server", gateway.address, tiny.CORPUS_FILE)
        assert msa_json("ask", "--server", gateway.address, QUESTION)[0]["answer"] == "Orla Venn"

        nodes[2].process.kill()
        nodes[2].process.wait()
        [status] = msa_json("status", "--server", gateway.address)
        assert not status["ready"] and [node["healthy"] for node in status["nodes"]] == [True, True, True, False]
        assert "no decode node is serving" in msa("ask", "--server", gateway.address, QUESTION, check=False).stderr


def test_a_gateway_runs_without_importing_torch(tmp_path):
    script = f"""
import asyncio, pathlib, sys
import msa_server.cli.app, msa_server.launcher.local
from msa_core.checkpoint import Checkpoint
from msa_core.rpc.peers import Peers
from msa_server.gateway.app import open_gateway
from msa_server.gateway.settings import GatewaySettings

async def main():
    settings = GatewaySettings(pathlib.Path({str(tmp_path / "catalog")!r}))
    async with open_gateway(Checkpoint.open({str(tiny.MODEL)!r}), settings, Peers(), []):
        print("torch" in sys.modules)

asyncio.run(main())
"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "False\n"
    )
