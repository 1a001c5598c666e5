"""Runs the command in a fork of a process that has imported it already, which saves most of its time."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "msa_server.cli.app",
        "msa_server.launcher.local",
        "msa_server.launcher.embedded",
        "transformers.tokenization_utils_fast",
        __name__,
    ]
)


def run_forked(arguments, environment, timeout):
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("out", "err")]
        process = _FORKS.Process(target=_main, args=(arguments, dict(environment), Path.cwd(), outputs))
        process.start()
        try:
            process.join(timeout)
            assert process.exitcode is not None, f"{arguments} didn't end"
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, *(path.read_text() for path in outputs))


def _main(arguments, environment, folder, outputs):
    from msa_server.cli.app import main

    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.argv = ["msa", *arguments]
    main()
