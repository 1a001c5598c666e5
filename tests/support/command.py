"""Runs the `msa` command as a user does."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time

import psutil

from tests.support.forking import run_forked

COMMAND = [sys.executable, "-m", "msa_server"]


def msa(*arguments, check=True, **environment):
    arguments, variables = list(map(str, arguments)), os.environ | environment
    if any(name.startswith("PYTHON") for name in environment):  # Those are read at the interpreter's start.
        result = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=200, env=variables)
    else:
        result = run_forked(arguments, variables, timeout=200)
    assert not check or result.returncode == 0, result.stderr
    return result


def msa_json(*arguments, **environment):
    return [json.loads(line) for line in msa(*arguments, "--json", **environment).stdout.splitlines()]


class Daemon:
    def __init__(self, process, log):
        self.process = process
        self.log = log

    def wait_for(self, pattern):
        deadline = time.monotonic() + 200
        while not (match := re.search(pattern, self.log.read_text())):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.05)
        return match

    @property
    def address(self):
        return self.wait_for(r"Serving gRPC on (\S+)\n")[1]

    @property
    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextlib.contextmanager
def daemon(log, *arguments, port=0):
    with log.open("w") as file:
        process = subprocess.Popen([*COMMAND, *map(str, arguments), f"--grpc-port={port}"], stderr=file)
    try:
        yield Daemon(process, log)
    finally:
        process.terminate()
        try:
            process.wait(20)
        finally:
            process.kill()


def assert_all_end(processes):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 15
    while survivors := list(filter(alive, processes)):
        if time.monotonic() > deadline:
            for survivor in survivors:
                survivor.kill()
            raise AssertionError(f"left behind: {survivors}")
        time.sleep(0.05)
