"""A load through `msa serve` against the bare stage-1 forward pass, in tokens per second, on synthetic documents."""

import argparse
import asyncio
import time
from itertools import count

import torch

from benchmarks.serving import serving
from benchmarks.synthetic import documents
from benchmarks.timing import SMOL, report, seconds, side_by_side
from msa_core.checkpoint import Checkpoint
from msa_core.models.loader import load_model
from msa_core.proto import api
from msa_core.runtime.tasks import stream_of
from msa_core.settings import NodeSettings
from msa_server.client.connection import connect
from msa_server.client.uploading import put_requests
from msa_server.gateway.catalog.bank_settings import BankSettings
from msa_server.gateway.text.templates import Templates
from msa_server.gateway.text.tokenizer import Tokenizer
from prefill_node.encoding.encoder import batch_tokens, layer_inputs, packs

WORDS = 200


async def load(address: str, batch: list[api.Document]) -> float:
    """Seconds until all of it is stored, encoded, on disk and visible."""
    async with connect(address) as gateway:
        began = time.perf_counter()
        outcome = await gateway.put_documents(stream_of(put_requests("", batch)))
        assert outcome.added == len(batch)
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--documents", type=int, default=100)
    arguments = parser.parse_args()
    checkpoint = Checkpoint.open(arguments.model)
    model = load_model(checkpoint, NodeSettings(device="cpu", dtype="float32"))
    batch, layers = list(documents(arguments.documents, WORDS)), BankSettings.defaults(checkpoint).router_layers
    templates, serial = Templates(Tokenizer(checkpoint)), count()
    passages = [templates.passage(number, document.text) for number, document in enumerate(batch)]
    tokens = sum(map(len, passages))

    def bare() -> None:
        for span in packs(passages, batch_tokens(model)):
            for _ in layer_inputs(model, passages[span], layers):
                pass

    def through(address: str) -> float:
        fresh = [api.Document(id=str(next(serial)), text=document.text) for document in batch]
        return tokens / asyncio.run(load(address, fresh))

    with serving(arguments.model) as embedded, serving(arguments.model, "--memory=2") as processes:
        contenders = {
            "bare": lambda: tokens / seconds(bare),
            "embedded": lambda: through(embedded.address),
            "processes": lambda: through(processes.address),
        }
        rates = side_by_side(contenders, 7)  # The turn that warms up also fits the routers.
    report(**rates, **{f"{name}_ratio": rates[name] / rates["bare"] for name in ("embedded", "processes")})


if __name__ == "__main__":
    with torch.inference_mode():
        main()
