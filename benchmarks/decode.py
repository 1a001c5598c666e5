"""Decoded tokens per second in float32: a running server, seen by its gRPC client, against transformers."""

import argparse
import asyncio
import inspect
import time
from functools import partial

import torch
import transformers

from benchmarks.engine import NEW_TOKENS, random_prompts, served
from benchmarks.serving import PROCESSES, serving
from benchmarks.timing import SMOL, report, side_by_side


@torch.inference_mode()
def baseline(model: transformers.PreTrainedModel, prompts: list[list[int]]) -> float:
    """A bare greedy loop on its cache, which is faster than `generate`."""
    # Recent releases of transformers renamed the argument.
    argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    options = {argument: transformers.DynamicCache(), "use_cache": True, "logits_to_keep": 1}
    output = model(torch.tensor(prompts), **options)
    began = time.perf_counter()
    for _ in range(NEW_TOKENS - 1):
        output = model(output.logits.argmax(-1), **options)
    return len(prompts) * (NEW_TOKENS - 1) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    name = parser.parse_args().model
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def ours(address: str, prompts: list[list[int]]) -> float:
        return asyncio.run(served(address, prompts))[1]

    with serving(name, "--no-speculation") as embedded, serving(name, "--no-speculation", *PROCESSES) as cluster:
        for streams in (1, 8):
            prompts = random_prompts(streams)
            contenders = {
                "transformers": partial(baseline, model, prompts),
                "embedded": partial(ours, embedded.address, prompts),
                "cluster": partial(ours, cluster.address, prompts),
            }
            rates = side_by_side(contenders, 3)
            ratios = {f"{mode}_ratio": rates[mode] / rates["transformers"] for mode in ("embedded", "cluster")}
            report(streams=streams, **rates, **ratios)


if __name__ == "__main__":
    main()
