"""A Valkey or Redis server of the tests' own, on loopback."""

import contextlib
import shutil
import socket
import subprocess
import time

import redis

from tests.support.programs import free_ports

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")


class RedisServer:
    def __init__(self, folder):
        [self.port] = free_ports(1)
        self._folder, self.url = folder, f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)

    def start(self, *more):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--dir", self._folder]
        self.process = subprocess.Popen([PROGRAM, *options, *more], stdout=subprocess.DEVNULL)
        for _ in range(400):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.05)
        raise AssertionError(f"{PROGRAM} didn't start")

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def redis_cluster(folder):
    """Two servers that each hold half of the slots."""
    servers, buses = [RedisServer(folder) for _ in range(2)], free_ports(2)
    with contextlib.ExitStack() as stack:
        for half, (server, bus) in enumerate(zip(servers, buses, strict=True)):
            server.start("--cluster-enabled", "yes", "--cluster-port", str(bus), "--cluster-config-file", f"{bus}.conf")
            stack.callback(server.kill)
            server.client.execute_command("CLUSTER ADDSLOTSRANGE", half * 8192, half * 8192 + 8191)
        servers[0].client.execute_command("CLUSTER MEET", "127.0.0.1", servers[1].port, buses[1])
        for _ in range(400):
            if all(each.client.execute_command("CLUSTER INFO")["cluster_state"] == "ok" for each in servers):
                break
            time.sleep(0.05)
        yield servers
