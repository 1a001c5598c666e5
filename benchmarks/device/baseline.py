"""transformers' `generate` for one stream, on the same weights."""

import functools
import json

import torch
import transformers

from benchmarks.device.checkpoint import random_checkpoint
from benchmarks.device.cluster import random_tokens
from benchmarks.device.workload import Figures, Shape, Workload
from benchmarks.timing import seconds


def measure(workload: Workload) -> Figures:
    model = transformers_model(workload.shape, torch.bfloat16)
    steps = max(2, workload.decode_steps // 4)
    prompt = torch.tensor([random_tokens(workload.shape, workload.context_tokens - steps // 2)], device="cuda")

    def generate(tokens: int) -> None:
        mask = torch.ones_like(prompt)
        model.generate(prompt, attention_mask=mask, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
        torch.cuda.synchronize()

    def fastest(tokens: int) -> float:
        return min(seconds(functools.partial(generate, tokens)) for _ in range(2))

    # The difference leaves out the prefill.
    return {"transformers_tokens_per_second": steps / (fastest(1 + steps) - fastest(1))}


def transformers_model(shape: Shape, dtype: torch.dtype) -> torch.nn.Module:
    """The random checkpoint without its routers, which is a Qwen3."""
    folder = random_checkpoint(shape)
    fields = json.loads((folder / "config.json").read_text())
    for name in ("model_type", "architectures", "msa_config", "sliding_window"):
        del fields[name]
    config = transformers.Qwen3Config(**fields)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.Qwen3ForCausalLM.from_pretrained(folder, config=config, dtype=dtype).to("cuda")
