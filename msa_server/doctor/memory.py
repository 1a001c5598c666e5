"""Whether a model's weights fit a device, with room for KV."""

import math

import torch

from msa_core.checkpoint.config import DecoderConfig
from msa_core.runtime.device import dtype_name, memory_budget, pick_precision
from msa_core.runtime.memory import free_host_memory
from msa_core.settings import NodeSettings
from msa_server.doctor.check import Failure

REMEDY = "Stop whatever else uses the device, or name another with --device"
# Room for one request of ordinary length.
_LEAST_KV_TOKENS = 4096


def check_memory(config: DecoderConfig, device: torch.device) -> str:
    dtype, bits = pick_precision("auto", "auto", config.stored_dtype, device)
    weights = config.parameters * (1 if bits else dtype.itemsize)
    token_bytes = config.depth * math.prod(config.slot_shape) * dtype.itemsize
    free = _free_bytes(device)
    precision = "int8" if bits else dtype_name(dtype)
    found = f"{device} has {free / 1e9:,.1f} GB free, and the weights take {weights / 1e9:,.2f} GB in {precision}"
    tokens = (free - weights) // token_bytes
    if tokens < _LEAST_KV_TOKENS:
        spread = ", spread the model over several with --prefill-tp and --decode-tp" if device.type == "cuda" else ""
        raise Failure(
            f"{found}, which leaves no room for {_LEAST_KV_TOKENS:,} tokens of KV. "
            f"Stop whatever else uses the device{spread}, or name a smaller model with --model"
        )
    return f"{found}; the rest would hold {tokens:,} tokens of KV"


def _free_bytes(device: torch.device) -> int:
    budget = memory_budget(device, NodeSettings.memory_fraction)
    return free_host_memory() if budget is None else min(budget, torch.cuda.mem_get_info(device)[0])
