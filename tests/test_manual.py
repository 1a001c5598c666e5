"""Runs the examples of the README and the manual, page by page, on the tiny checkpoint."""

import asyncio
import contextlib
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.cluster import eventually, start_cluster
from tests.support.files import pdf, write
from tests.support.programs import free_ports, program
from tests.support.web import serving_http

ROOT = Path(__file__).parent.parent
# These set up, test, or need what a test machine lacks: a GPU, containers or a cluster.
NOT_RUN = ("make ", "pip install ", "MAX_JOBS=", "docker ", "kubectl ", "helm install ", "helm upgrade ")
OF_ORDINARY_MODELS = ("clients.md", "memory.md")
SERVERS = ("msa serve", "msa gateway", "msa node")


def examples_of(page):
    """Shell commands, and whole Python programs."""
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        assert language in ("sh", "console", "python", "json", "text"), f"{page} has a block of unknown kind"
        lines = text.replace("\\\n", "").splitlines()
        if language == "python":
            yield f"python -c {shlex.quote(text)}"
        elif language in ("sh", "console"):
            commands = lines if language == "sh" else [line[2:] for line in lines if line.startswith("$ ")]
            yield from (command for command in commands if not command.startswith(NOT_RUN))


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if any(examples_of(page))]


def lay_out(home):
    """The files that the examples speak of."""
    for folder in ("examples/notes", "notes", "handbook"):
        shutil.copytree(ROOT / "examples" / "notes", home / folder)
    (home / "deploy").symlink_to(ROOT / "deploy")
    write(home / "report.pdf", pdf("The revenue was nine."))
    write(home / "tickets.csv", "id,text,team,year\nT1,Ann holds the pager.,ops,2021\n")
    write(home / "corpus.jsonl", "\n".join(json.dumps({"id": n, "text": text}) for n, text in enumerate(tiny.CORPUS)))
    write(home / "questions.jsonl", json.dumps({"question": tiny.CASES[0]["question"], "relevant": ["26"]}))
    write(home / ".curlrc", "fail-with-body\nnoproxy = *\n")


class Shell:
    """Keeps exported variables, and leaves servers running, as a person with several terminals would."""

    def __init__(self, home, ports, stack):
        self._home, self._ports, self._stack = home, ports, stack
        self._variables = os.environ | {
            "HOME": str(home),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "MSA_MODEL": str(tiny.MODEL),
            "MSA_MAX_TOKENS": "40",
            "MSA_NUM_PROMPTS": "3",
            "MSA_RANDOM_OUTPUT_LEN": "4",
            "MSA_SWEEP_STEPS": "2",
            "MSA_HTTP": "true",
            "MSA_GRPC_PORT": ports["50051"],
            "MSA_HTTP_PORT": ports["8000"],
        }
        self._starting = []
        self._whole = None

    async def run(self, example):
        command = re.sub(r"\b(50051|8000|700\d)\b", lambda match: self._ports[match[0]], example)
        command = re.sub(r"^(curl|grpcurl|helm)\b", lambda match: program(match[0]), command)
        command = command.replace("--model MODEL", f"--model {tiny.MODEL}")
        if command.startswith(SERVERS):
            await self._start(command)
            return
        await self.settle()
        server = {} if re.search("--corpus|--data", command) else {"MSA_SERVER": f"127.0.0.1:{self._ports['50051']}"}
        process, log = await self._spawn(f"{command}\nenv -0 > variables", server)
        assert await process.wait() == 0, f"{example}\n{log.read_text()}"
        if command.startswith("export "):
            self._variables = dict(
                pair.split("=", 1) for pair in (self._home / "variables").read_text().split("\0")[:-1]
            )

    async def settle(self):
        """Waits for the servers that have been started."""
        while self._starting:
            process, log, sign = self._starting.pop()
            await eventually(lambda: sign in log.read_text() or process.returncode is not None, 200)  # noqa: B023
            assert process.returncode is None, log.read_text()

    async def _start(self, command):
        is_node = command.startswith("msa node")
        if not is_node and self._whole:  # They would take the same port.
            await _stop(self._whole)
        process, log = await self._spawn(f"exec {command}", {})
        self._starting.append((process, log, "Serving gRPC" if is_node else "Ready."))
        self._whole = self._whole if is_node else process

    async def _spawn(self, command, variables):
        log = self._home / f"{len(list(self._home.glob('*.log')))}.log"
        with log.open("w") as file:
            process = await asyncio.create_subprocess_exec(
                *("bash", "-eo", "pipefail", "-c", command),
                cwd=self._home,
                env=self._variables | variables,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        self._stack.push_async_callback(_stop, process)
        return process, log


def given_cluster(page, folder):
    if page.name not in OF_ORDINARY_MODELS:
        return start_cluster(folder / "given", corpus=tiny.CORPUS)
    settings = {"encoders": tiny.WITH_RERANKER}
    return start_cluster(folder / "given", tiny.ordinary(folder / "ordinary"), corpus=tiny.CORPUS, gateway=settings)


async def _stop(process):
    if process.returncode is None:
        process.terminate()
        await process.wait()


@pytest.mark.parametrize(
    "page", [PAGES[0], *(pytest.param(page, marks=pytest.mark.long) for page in PAGES[1:])], ids=lambda page: page.name
)
async def test_a_pages_examples_succeed(page, tmp_path):
    examples = list(examples_of(page))
    lay_out(tmp_path)
    ports = dict(zip(("50051", "8000", "7000", "7001", "7002", "7003"), map(str, free_ports(6)), strict=True))
    async with contextlib.AsyncExitStack() as stack:
        # A page that starts no gateway takes one for granted.
        if not any(example.startswith(SERVERS[:2]) for example in examples):
            cluster = await stack.enter_async_context(given_cluster(page, tmp_path))
            web = await stack.enter_async_context(serving_http(cluster.gateway))
            ports |= {"50051": cluster.address.rpartition(":")[2], "8000": web.url.rpartition(":")[2]}
        shell = Shell(tmp_path, ports, stack)
        for example in examples:
            await shell.run(example)
        await shell.settle()


@pytest.mark.parametrize("page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
