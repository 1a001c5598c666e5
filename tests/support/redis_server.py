"""A Valkey or Redis server of the tests' own, on loopback."""

import contextlib
import shutil
import socket
import subprocess
import time

import redis

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")


class RedisServer:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._folder, self.url = folder, f"redis://127.0.0.1:{self._port}/0"
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self._port), "--save", "", "--dir", self._folder]
        self.process = subprocess.Popen([PROGRAM, *options], stdout=subprocess.DEVNULL)
        for _ in range(400):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port)):
                return
            time.sleep(0.05)
        raise AssertionError(f"{PROGRAM} didn't start")

    def kill(self):
        self.process.kill()
        self.process.wait()
