"""A load through `msa serve` against the encoder's bare forward pass, in tokens per second, on synthetic documents."""

import argparse
import asyncio
import time
from itertools import count

import torch

from benchmarks.serving import serving
from benchmarks.synthetic import documents
from benchmarks.timing import SMOL, report, seconds, side_by_side
from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.encoder_files import EncoderFiles
from msa_core.models.encoders import SentenceEncoder
from msa_core.proto import api
from msa_core.runtime.tasks import stream_of
from msa_server.client.connection import connect
from msa_server.client.uploading import put_requests
from msa_server.gateway.catalog.bank_settings import DEFAULT_ENCODERS
from msa_server.gateway.text.tokenizer import Tokenizer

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
    tokenizer = Tokenizer(Checkpoint.open(arguments.model))
    encoder = SentenceEncoder(EncoderFiles.open(DEFAULT_ENCODERS["encoder"]), torch.device("cpu"))
    batch = list(documents(arguments.documents, WORDS))
    serial = count()
    tokens = sum(len(tokenizer.ids(document.text)) for document in batch)

    def bare() -> None:
        for rows in encoder.texts([document.text for document in batch]):
            encoder.vectors(rows)

    def through(address: str) -> float:
        fresh = [api.Document(id=str(next(serial)), text=document.text) for document in batch]
        return tokens / asyncio.run(load(address, fresh))

    with serving(arguments.model) as embedded, serving(arguments.model, "--memory=2") as processes:
        contenders = {
            "bare": lambda: tokens / seconds(bare),
            "embedded": lambda: through(embedded.address),
            "processes": lambda: through(processes.address),
        }
        rates = side_by_side(contenders, 7)
    report(**rates, **{f"{name}_ratio": rates[name] / rates["bare"] for name in ("embedded", "processes")})


if __name__ == "__main__":
    with torch.inference_mode():
        main()
