"""Decoded tokens per second in float32: a running server, seen by its gRPC client, against transformers."""

import argparse
import asyncio
import inspect
import time
from functools import partial

import torch
import transformers

from benchmarks.serving import serving
from benchmarks.timing import SMOL, report, side_by_side
from msa_core.proto import api
from msa_server.client.connection import connect

PROMPT_TOKENS, NEW_TOKENS = 256, 96


async def served(address: str, prompts: list[list[int]]) -> float:
    """Counts from when the last stream has its first token until the first stream has its last."""
    async with connect(address) as gateway:

        async def arrivals(prompt: list[int]) -> list[float]:
            stopping = api.Stopping(max_tokens=NEW_TOKENS, ignore_eos=True)
            events = gateway.generate(api.GenerateRequest(token_ids=api.TokenIds(ids=prompt), stopping=stopping))
            return [time.perf_counter() async for event in events if event.delta.token_ids]

        streams = await asyncio.gather(*map(arrivals, prompts))
    start, end = max(times[0] for times in streams), min(times[-1] for times in streams)
    return sum(start < at <= end for times in streams for at in times) / (end - start)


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
        return asyncio.run(served(address, prompts))

    torch.manual_seed(0)
    with serving(name) as embedded, serving(name, "--prefill=1", "--decode=1") as cluster:
        for streams in (1, 8):
            prompts = torch.randint(100, model.config.vocab_size, (streams, PROMPT_TOKENS)).tolist()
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
