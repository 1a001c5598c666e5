import asyncio
import contextlib
import sys

import pytest

from tests.support.certificates import issue

SERVER = """
import asyncio, pathlib, sys
from msa_core.rpc.server import Server
from msa_core.rpc.tls import Tls, TlsFiles

async def main():
    server = Server("127.0.0.1", 0, Tls(TlsFiles(*map(pathlib.Path, sys.argv[1:]))))
    async with server.serving({}):
        print(server.address, flush=True)
        await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


@pytest.mark.long
@pytest.mark.parametrize("rotating", [False, True])
async def test_a_server_survives_connections_that_arrive_together(tmp_path, rotating):
    """gRPC frees a replaced certificate while another thread may still be starting a handshake with it."""

    async def connect():
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection(host, port)
            writer.write_eof()
            await reader.read()
            writer.close()

    files = issue(tmp_path)
    pipe = asyncio.subprocess.PIPE
    server = await asyncio.create_subprocess_exec(
        sys.executable, "-c", SERVER, *vars(files).values(), stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL
    )
    try:
        host, port = (await server.stdout.readline()).decode().strip().split(":")
        for wave in range(300):
            if rotating and wave % 10 == 0:
                issue(tmp_path)
            await asyncio.gather(*(connect() for _ in range(16)))
    finally:
        await server.communicate(b"")
    assert server.returncode == 0
