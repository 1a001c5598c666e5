"""Stage 1 for an adapted model against a full forward pass, in tokens per second, on synthetic passages."""

import argparse

import torch
import transformers

from benchmarks.routers import fitted_router
from benchmarks.timing import SMOL, report, seconds, side_by_side
from msa_core.checkpoint import Checkpoint
from msa_core.models.loader import load_model
from msa_core.settings import NodeSettings
from msa_server.gateway.catalog.bank_settings import BankSettings
from prefill_node.encoding.encoder import encode, layer_inputs

PASSAGES, PASSAGE_TOKENS = 4, 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    checkpoint = Checkpoint.open(parser.parse_args().model)
    model = load_model(checkpoint, NodeSettings(device="cpu", dtype="float32"))
    # Without the language-model head, which encoding wouldn't need either.
    theirs = transformers.AutoModel.from_pretrained(checkpoint.folder, dtype=torch.float32)

    torch.manual_seed(0)
    token_ids = torch.randint(100, checkpoint.vocabulary, (PASSAGES, PASSAGE_TOKENS))
    passages, bank = token_ids.tolist(), BankSettings.defaults(checkpoint)
    router = fitted_router(model, bank.router_layers, passages)

    work = {
        "encoding": lambda: encode(model, router, passages, cosine=True),
        "our_full_pass": lambda: next(layer_inputs(model, passages, [checkpoint.depth - 1])).kv,
        "transformers_full_pass": lambda: theirs(token_ids, use_cache=False),
    }
    rates = side_by_side({name: lambda run=run: token_ids.numel() / seconds(run) for name, run in work.items()}, 5)
    report(**rates, ratio=rates["encoding"] / max(rates["our_full_pass"], rates["transformers_full_pass"]))


if __name__ == "__main__":
    with torch.inference_mode():
        main()
