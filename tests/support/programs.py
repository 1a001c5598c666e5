"""Programs that some tests need. Without one they skip, except in CI."""

import contextlib
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

# Where .ci/run puts those that Debian lacks.
_TOOLS = Path(__file__).parents[2] / ".cache" / "tools" / "bin"


def program(*names):
    for name in names:
        if found := shutil.which(name) or shutil.which(name, path=_TOOLS):
            return found
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} isn't installed")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def running_program(log, name, *arguments):
    with (
        log.open("w") as file,
        subprocess.Popen([program(name), *map(str, arguments)], stdout=file, stderr=file) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
