"""An embedded cluster on the device, and requests for it."""

import contextlib
import random
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from benchmarks.device.checkpoint import random_checkpoint
from benchmarks.device.workload import Shape, Workload
from msa_core.checkpoint import Checkpoint
from msa_core.proto import api
from msa_core.settings import NodeSettings
from msa_server.gateway.app import Gateway
from msa_server.gateway.settings import GatewaySettings
from msa_server.launcher.layout import Layout, catalog_file
from msa_server.launcher.local import local_cluster
from msa_server.services import Api


@contextlib.asynccontextmanager
async def embedded_cluster(workload: Workload, data: Path | None = None) -> AsyncIterator[Gateway]:
    checkpoint = Checkpoint.open(str(random_checkpoint(workload.shape)))
    # Random weights repeat themselves, which would flatter speculation.
    settings = NodeSettings(device="cuda", kv_tokens=workload.kv_tokens, speculation=False)
    with tempfile.TemporaryDirectory() as temporary:
        data = data or Path(temporary)
        async with local_cluster(checkpoint, data, GatewaySettings(catalog_file(data)), settings, Layout()) as gateway:
            yield gateway


def random_tokens(shape: Shape, count: int) -> list[int]:
    """New at each call, so that no cache has them."""
    return random.choices(range(shape.vocabulary), k=count)


def request_for(prompt: list[int], max_tokens: int, **fields: object) -> api.GenerateRequest:
    """It goes on past end of sequence, unless a grammar decides where it ends."""
    request = api.GenerateRequest(token_ids=api.TokenIds(ids=prompt), **fields)
    request.stopping.max_tokens = max_tokens
    request.stopping.ignore_eos = not request.decoding.HasField("constraint")
    return request


async def complete(client: Api, request: api.GenerateRequest) -> api.Completion:
    events = [event async for event in client.generate(request)]
    return events[-1].completion
