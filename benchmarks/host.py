"""Whether the host can feed a GPU: tokens a second for 64 gRPC streams, with the model's arithmetic left out.

The gateway, the decode node and the clients are three processes on two cores. A prefill node starts the streams.
"""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from benchmarks.serving import TINY, Served
from benchmarks.timing import report
from msa_core.proto import api
from msa_core.runtime.tasks import first_of
from msa_server.client.connection import connect
from msa_server.services import Api

STREAMS = 64
LAYERS = 36
# The tiny tokenizer's.
VOCABULARY = 608

_CORES = 2
_MAX_TOKENS = 16_384
_KV_TOKENS = STREAMS * 4096
_WARM_UP_SECONDS = 1.0
# The measurement ends at whichever of these comes first. The KV pool then never fills.
_MEASURED_TOKENS = STREAMS * 1024
_MEASURED_SECONDS = 10.0
_LIMIT_SECONDS = 120.0
_ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Figures:
    host_tokens_per_second: float
    tokens_per_event: float
    gateway_cpu_us_per_token: float
    decode_cpu_us_per_token: float


class Clients:
    """Streams that run until they are cancelled, and what they have received."""

    def __init__(self, gateway: Api) -> None:
        self.begun: set[int] = set()
        self.tokens = 0
        self.events = 0
        self._gateway = gateway

    async def stream(self, index: int) -> Figures:
        prompt = api.TokenIds(ids=[300 + index] * 8)
        request = api.GenerateRequest(token_ids=prompt, stopping=api.Stopping(max_tokens=_MAX_TOKENS, ignore_eos=True))
        async with contextlib.aclosing(self._gateway.generate(request)) as events:
            async for event in events:
                self.begun.add(index)
                self.tokens += len(event.delta.token_ids)
                self.events += 1
        raise RuntimeError("a stream ended before the measurement did")


def host_tokens_per_second() -> float:
    return measure().host_tokens_per_second


def measure() -> Figures:
    with tempfile.TemporaryDirectory() as folder, _on_two_cores(), contextlib.ExitStack() as stack:
        model = Path(folder, "model")
        _write_checkpoint(model)
        engine = [f"--model={model}", "--device=cpu", "--dtype=float32", "--threads=1", "--no-speculation"]
        prefill_process = stack.enter_context(_process("msa_server", "node", "prefill", *engine, "--kv-tokens=4096"))
        decode_process = stack.enter_context(
            _process("benchmarks.host_node", "node", "decode", *engine, f"--kv-tokens={_KV_TOKENS}")
        )
        prefill = _served(prefill_process)
        decode = _served(decode_process)
        flags = [f"--model={model}", f"--data={folder}", f"--nodes={prefill.address},{decode.address}", "--no-http"]
        gateway = _served(stack.enter_context(_process("msa_server", "gateway", *flags)))
        return asyncio.run(_load(gateway, decode))


async def _load(gateway: Served, decode: Served) -> Figures:
    async with asyncio.timeout(_LIMIT_SECONDS), connect(gateway.address) as client:
        clients = Clients(client)
        return await first_of([_watch(clients, gateway, decode), *map(clients.stream, range(STREAMS))])


async def _watch(clients: Clients, gateway: Served, decode: Served) -> Figures:
    """Counts only while all streams run."""
    while len(clients.begun) < STREAMS:
        await asyncio.sleep(0.05)
    await asyncio.sleep(_WARM_UP_SECONDS)
    clients.tokens = clients.events = 0
    gateway_before = _cpu_seconds(gateway)
    decode_before = _cpu_seconds(decode)
    began = time.perf_counter()
    while clients.tokens < _MEASURED_TOKENS and time.perf_counter() - began < _MEASURED_SECONDS:
        await asyncio.sleep(0.05)
    return Figures(
        host_tokens_per_second=clients.tokens / (time.perf_counter() - began),
        tokens_per_event=clients.tokens / clients.events,
        gateway_cpu_us_per_token=1e6 * (_cpu_seconds(gateway) - gateway_before) / clients.tokens,
        decode_cpu_us_per_token=1e6 * (_cpu_seconds(decode) - decode_before) / clients.tokens,
    )


def _cpu_seconds(server: Served) -> float:
    times = psutil.Process(server.pid).cpu_times()
    return float(times.user + times.system)


def _write_checkpoint(folder: Path) -> None:
    """As deep as MSA-4B, and narrow, with random weights."""
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.Qwen3Config(
        vocab_size=VOCABULARY,
        num_hidden_layers=LAYERS,
        hidden_size=32,
        intermediate_size=32,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=32,
    )
    transformers.Qwen3ForCausalLM(config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(TINY / name, folder)


@contextlib.contextmanager
def _on_two_cores() -> Iterator[None]:
    """For this thread, and the threads and processes that it starts. Only Linux can restrict them."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:_CORES])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


@contextlib.contextmanager
def _process(module: str, *arguments: str) -> Iterator["subprocess.Popen[str]"]:
    command = [sys.executable, "-m", module, *arguments, "--grpc-port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=_ROOT) as process:
        try:
            yield process
        finally:
            process.kill()


def _served(process: "subprocess.Popen[str]") -> Served:
    """Waits until it listens."""
    assert process.stderr
    said = ""
    for said in process.stderr:
        if said.startswith("Serving gRPC"):
            return Served(said.split()[-1], process.pid)
    raise RuntimeError(f"a server exited while starting: {said.strip()}")


if __name__ == "__main__":
    report(**asdict(measure()))
