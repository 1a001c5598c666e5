"""The perplexity of English prose with each kind of weights, beside llama.cpp's Q4_0.

The peer's file is widened and run in float32, so its own rounding of activations isn't held against it.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import llama
from benchmarks.timing import LARGE, report
from msa_core.checkpoint import Checkpoint
from msa_core.models import packed
from msa_core.models.loader import load_model
from msa_core.settings import NodeSettings
from msa_server.gateway.text.tokenizer import Tokenizer
from msa_server.prose import prose

WINDOW_TOKENS = 512


@torch.inference_mode()
def perplexity(checkpoint: Checkpoint, weights: str, windows: list[Tensor]) -> float:
    model = load_model(checkpoint, NodeSettings(device="cpu", dtype="float32", weights=weights))
    losses = []
    for window in windows:
        hidden = packed.embed(model, window.tolist())
        for layer in range(checkpoint.depth):
            [hidden] = packed.run_layer(model, layer, [len(window)], False, hidden)
        logits = model.decoder.logits(model.decoder.final_norm(hidden[:-1]))
        losses.append(torch.nn.functional.cross_entropy(logits, window[1:], reduction="none"))
    return float(torch.cat(losses).mean().exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--text", type=Path, help="in place of our own prose")
    parser.add_argument("--windows", type=int, default=8, help=f"at most so many, of {WINDOW_TOKENS} tokens")
    arguments = parser.parse_args()
    checkpoint = Checkpoint.open(arguments.model)
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else prose()
    windows = list(torch.tensor(Tokenizer(checkpoint).ids(text)).split(WINDOW_TOKENS)[: arguments.windows])
    contenders = {weights: (checkpoint, weights) for weights in ("full", "int8", "int4")}
    if checkout := llama.find():
        contenders["q4_0"] = (Checkpoint.open(str(llama.Llama(checkout, checkpoint, "Q4_0").model)), "full")
    figures = {name: perplexity(*contender, windows) for name, contender in contenders.items()}
    report(tokens=sum(map(len, windows)), **figures)


if __name__ == "__main__":
    main()
