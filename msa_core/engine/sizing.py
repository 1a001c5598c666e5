"""How large a node's KV cache and its steps are."""

from dataclasses import replace

import torch

from msa_core.engine.kv_cache_manager import CacheConfig
from msa_core.engine.model_runner import kv_layout
from msa_core.errors import InvalidArgument
from msa_core.kv.cache import KVLayout
from msa_core.models.loader import Model
from msa_core.runtime.device import memory_budget
from msa_core.runtime.memory import free_host_memory
from msa_core.settings import GPU_KV_UTILIZATION, NodeSettings

# Unlike a GPU's, a CPU's memory is shared with everything else.
_CPU_UTILIZATION = 0.15
_CPU_TOKENS = 1 << 18
# Of the host's free memory, unless set. It is taken only as sequences are swapped out.
_SWAP_SHARE = 0.1


def step_tokens(model: Model, settings: NodeSettings) -> int:
    """Enough to fill the device, and no more, since others wait for the step."""
    return settings.step_tokens or (512 if model.decoder.device.type == "cpu" else 8192)


def cache_config(model: Model, settings: NodeSettings, layout: KVLayout, swaps: bool) -> CacheConfig:
    per_rank = settings.kv_tokens or pool_tokens(model, settings, layout.int8, bool(layout.state_size))
    tokens = per_rank * model.group.mesh.stripes
    swap_tokens = settings.swap_tokens
    if swap_tokens is None:
        swap_tokens = min(tokens, int(free_host_memory(settings.memory_budget) * _SWAP_SHARE) // layout.token_bytes)
    return CacheConfig(
        blocks=-(-tokens // layout.block_size),
        block_size=layout.block_size,
        layers=layout.layers,
        max_sequences=settings.max_num_seqs,
        swap_blocks=-(-swap_tokens // layout.block_size) * swaps,
        prefix_caching=settings.prefix_cache,
        window=layout.window,
    )


def pool_tokens(model: Model, settings: NodeSettings, int8: bool, keeps_states: bool) -> int:
    """The slots that the rank with the least room can hold."""
    with model.group.together("pool_tokens", int8):
        tokens = model.group.least(_own_tokens(model, settings, kv_layout(model, int8, keeps_states)))
    if tokens < 1:
        raise InvalidArgument(
            f"the weights leave no room for KV on {model.decoder.device}, or on another rank's device"
        )
    return tokens


def _own_tokens(model: Model, settings: NodeSettings, layout: KVLayout) -> int:
    part = model.group.mesh.part_of(model.group.rank)
    device = model.decoder.device
    budget = memory_budget(device, settings.memory_fraction)
    if budget is None:
        free = free_host_memory(settings.memory_budget) // part.stripes  # A node's ranks may share the host.
        utilization = settings.kv_utilization or _CPU_UTILIZATION
    else:
        torch.cuda.empty_cache()  # What loading the weights has left behind.
        free = min(budget - torch.cuda.memory_allocated(device), torch.cuda.mem_get_info(device)[0])
        utilization = settings.kv_utilization or GPU_KV_UTILIZATION
        layout = replace(layout.narrow(part), state_size=layout.state_size * part.stripes)
    tokens = int(free * utilization) // layout.token_bytes
    return tokens if budget or settings.kv_utilization else min(tokens, _CPU_TOKENS)
