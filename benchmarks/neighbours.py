"""What one caller, document or bank costs the others, through `msa serve`, on synthetic documents."""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable
from itertools import count
from pathlib import Path

import psutil

from benchmarks.serving import TINY, serving
from benchmarks.synthetic import documents
from benchmarks.timing import report
from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_core.runtime.tasks import all_of, running, stream_of
from msa_server import limits
from msa_server.client.connection import connect
from msa_server.client.uploading import put_requests
from msa_server.services import Api

SERIAL = count()


class Server:
    def __init__(self, gateway: Api, address: str, pid: int, data: Path) -> None:
        self.gateway = gateway
        self.address = address
        self.process = psutil.Process(pid)
        self.data = data

    @property
    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    @property
    def megabytes(self) -> float:
        return self.process.memory_info().rss / 1e6

    @contextlib.asynccontextmanager
    async def growth(self) -> AsyncIterator[list[float]]:
        """Yields a list whose largest entry is the most megabytes that the server took on during the block."""
        before, samples = self.megabytes, [0.0]

        async def sample() -> None:
            while True:
                await asyncio.sleep(0.005)
                samples.append(self.megabytes - before)

        async with running(sample()):
            yield samples

    async def put(self, bank: str, batch: list[api.Document], background: bool = False) -> None:
        requests = list(put_requests(bank, batch))
        requests[0].background = background
        await self.gateway.put_documents(stream_of(requests))


async def timed(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def ask(gateway: Api) -> None:
    """No two are alike, so no cache helps."""
    stopping = {"max_tokens": 32, "ignore_eos": True}
    request = api.AskRequest(question=f"{next(SERIAL)}: who keeps the bridge?", stopping=stopping)
    async for _ in gateway.ask(request):
        pass


def sentence() -> list[api.Document]:
    return [api.Document(id=str(next(SERIAL)), text="The harbour gate opens at dawn.")]


async def crowd(server: Server) -> None:
    """One connection keeps 200 questions open, and another asks one at a time."""

    async def median() -> float:
        return statistics.median([await timed(ask(server.gateway)) for _ in range(15)])

    async def keep_asking(gateway: Api) -> None:
        while True:
            await ask(gateway)

    await server.put("", list(documents(40, 60)))
    idle = await median()
    async with connect(server.address) as greedy, running(all_of(keep_asking(greedy) for _ in range(200))) as flood:
        await asyncio.sleep(5)
        crowded = await median()
        assert not flood.done(), flood.exception()
    report(idle_seconds=idle, crowded_seconds=crowded, ratio=crowded / idle)


async def long_question(server: Server) -> None:
    async def refused() -> None:
        with contextlib.suppress(InvalidArgument):
            await server.gateway.search(api.SearchRequest(question=("so it goes " * 200_000)[:1_999_000]))
            raise AssertionError("it was answered")

    await server.put("", sentence())
    async with server.growth() as megabytes:
        report(refusal_seconds=await timed(refused()), megabytes=max(megabytes))


async def large_document(server: Server) -> None:
    """Until it is stored. Its encoding goes on a stretch at a time, as any load's does."""
    await server.put("", list(documents(40, 200)))
    text = "\n\n".join(document.text for document in documents(200, 200))
    for size in (10**7, limits.DOCUMENT_BYTES - 100):
        document = api.Document(id=str(size), text=(text * (1 + size // len(text)))[:size])
        async with server.growth() as megabytes:
            seconds = await timed(server.put("large", [document], background=True))
        report(document_megabytes=size / 1e6, seconds=seconds, megabytes=max(megabytes))
        await server.gateway.delete_bank(api.DeleteBankRequest(name="large"))


async def load(server: Server) -> None:
    """A write to one bank, alone and while another is loading."""

    async def median() -> float:
        return statistics.median([await timed(server.put("small", sentence())) for _ in range(7)])

    idle = await median()
    await server.put("loading", list(documents(5000, 200)), background=True)
    report(idle_seconds=idle, beside_a_load_seconds=await median())


async def purge(server: Server) -> None:
    """Half of the documents are deleted, and the bank is compacted."""
    for size in (2000, 20_000):
        bank, batch = f"bank-{size}", list(documents(size, 4))
        await server.put(bank, batch)
        before = server.cpu_seconds
        await server.gateway.delete_documents(api.DeleteDocumentsRequest(bank=bank, ids=[d.id for d in batch[::2]]))
        waits = []
        async with running(server.gateway.compact_bank(api.CompactBankRequest(name=bank))) as compacting:
            while not (await asyncio.wait([compacting], timeout=0.5))[0]:
                waits.append(await timed(server.put("other", sentence())))
            compacting.result()
        report(documents=size, cpu_seconds=server.cpu_seconds - before, other_banks_longest_write=max(waits, default=0))


async def idle_banks(server: Server) -> None:
    def disk_megabytes() -> float:
        return sum(path.stat().st_blocks for path in server.data.rglob("*")) * 512 / 1e6

    await server.put("first", sentence())
    memory, disk = server.megabytes, disk_megabytes()
    seconds = [await timed(server.put(f"bank-{index}", sentence())) for index in range(1000)]
    report(
        new_bank_seconds=statistics.median(seconds[-100:]),
        memory_megabytes_each=(server.megabytes - memory) / 1000,
        disk_megabytes_each=(disk_megabytes() - disk) / 1000,
    )
    await asyncio.sleep(3)
    before = server.cpu_seconds
    await asyncio.sleep(20)
    share = (server.cpu_seconds - before) / 20
    status = statistics.median([await timed(server.gateway.status(api.StatusRequest())) for _ in range(7)])
    report(idle_share_of_a_core=share, status_seconds=status)


TRIALS = {trial.__name__: trial for trial in (crowd, long_question, large_document, load, purge, idle_banks)}


async def measure(name: str, address: str, pid: int, data: Path) -> None:
    async with connect(address) as gateway:
        while not (await gateway.status(api.StatusRequest())).ready:
            await asyncio.sleep(0.2)
        await TRIALS[name](Server(gateway, address, pid, data))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `msa serve`.")
    parser.add_argument("--trial", action="append", choices=list(TRIALS), help="by default, all")
    parser.add_argument("--model", default=str(TINY))
    arguments, flags = parser.parse_known_args()
    for name in arguments.trial or TRIALS:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as data, serving(arguments.model, *flags, data=Path(data)) as served:
            await measure(name, *served, Path(data))


if __name__ == "__main__":
    asyncio.run(main())
