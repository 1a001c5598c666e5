"""How large a node's KV cache and its steps are."""

import contextlib
import math
import os
from pathlib import Path

import torch

from msa_core.errors import InvalidArgument
from msa_core.models.loader import Model
from msa_core.runtime.device import memory_budget
from msa_core.settings import GPU_KV_UTILIZATION, NodeSettings

# Unlike a GPU's, a CPU's memory is shared with everything else.
_CPU_UTILIZATION = 0.15
_CPU_TOKENS = 1 << 18


def step_tokens(model: Model, settings: NodeSettings) -> int:
    """Enough to fill the device, and no more, since others wait for the step."""
    return settings.step_tokens or (512 if model.decoder.device.type == "cpu" else 8192)


def token_bytes(model: Model) -> int:
    """One token's KV at all layers, in the model's precision."""
    config = model.decoder.config
    return config.depth * math.prod(config.slot_shape) * model.decoder.dtype.itemsize


def cache_tokens(model: Model, settings: NodeSettings, each: int, share: float = 1.0) -> int:
    """How many tokens of `each` bytes to keep: as set, or else `share` of what the utilisation gives."""
    if settings.kv_tokens:
        return settings.kv_tokens
    device = model.decoder.device
    if (budget := memory_budget(device, settings.memory_fraction)) is None:
        free, utilization = free_host_memory(), _CPU_UTILIZATION
    else:
        free = min(budget - torch.cuda.memory_allocated(device), torch.cuda.mem_get_info(device)[0])
        utilization = GPU_KV_UTILIZATION
    tokens = int(free * (settings.kv_utilization or utilization) * share) // each
    if tokens < 1:
        raise InvalidArgument(f"the weights leave no room for KV on {device}: {max(0, free) / 2**30:.1f} GiB are free")
    return tokens if budget or settings.kv_utilization else min(tokens, _CPU_TOKENS)


def free_host_memory(root: Path = Path("/")) -> int:
    """What the machine has available, or what the container's limit leaves if that is less."""
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2  # Where nothing below tells.
    with contextlib.suppress(OSError):
        free = _fields(root / "proc/meminfo").get("MemAvailable:", free >> 10) << 10
    group = root / "sys/fs/cgroup"
    with contextlib.suppress(OSError, ValueError):  # Without a limit, memory.max says "max".
        free = min(free, int((group / "memory.max").read_text()) - _fields(group / "memory.stat").get("anon", 0))
    return free


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
