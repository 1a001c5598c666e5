"""The stand-in's versions of what `torch.cuda` and `torch.accelerator` offer."""

import functools
from types import SimpleNamespace

import torch

from tests.stand_in import graphs, streams
from tests.stand_in.backend import device_index, library
from tests.stand_in.faults import require_healthy
from tests.stand_in.generators import Generator
from tests.stand_in.memory import memory_of

NAME = "Stand-in device"


def set_device(device):
    library().set_device(device_index(device))


def _exchange_device(index):
    """Behind `torch.cuda.device` and `device_of`, which give -1 for the CPU."""
    if index < 0:
        return -1
    previous = device_index()
    set_device(index)
    return previous


def get_device_properties(device=None):
    total = memory_of(device).limit
    return SimpleNamespace(name=NAME, major=9, minor=0, total_memory=total, multi_processor_count=132)


def mem_get_info(device=None):
    require_healthy()
    memory = memory_of(device)
    return max(memory.limit - memory.allocated, 0), memory.limit


def reset_peak_memory_stats(device=None):
    memory = memory_of(device)
    memory.peak = memory.allocated


def _nothing(*args):
    """For work that the stand-in doesn't need: it has no driver and no cache, and draws the CPU's random numbers."""


_BOTH = {
    "is_available": lambda: True,
    "device_count": lambda: library().device_count(),
    "synchronize": streams.synchronize,
    "empty_cache": _nothing,
    "memory_allocated": lambda device=None: memory_of(device).allocated,
    "memory_reserved": lambda device=None: memory_of(device).allocated,
    "max_memory_allocated": lambda device=None: memory_of(device).peak,
    "max_memory_reserved": lambda device=None: memory_of(device).peak,
    "reset_peak_memory_stats": reset_peak_memory_stats,
}
_ACCELERATOR = {"set_device_index": set_device, "get_memory_info": mem_get_info}
_CUDA = {
    "_lazy_init": _nothing,
    "init": _nothing,
    "manual_seed": _nothing,
    "manual_seed_all": _nothing,
    "_exchange_device": _exchange_device,
    "_maybe_exchange_device": _exchange_device,
    "current_device": device_index,
    "set_device": set_device,
    "get_device_properties": get_device_properties,
    "get_device_capability": lambda device=None: (9, 0),
    "get_device_name": lambda device=None: NAME,
    "is_bf16_supported": lambda including_emulation=True: True,
    "mem_get_info": mem_get_info,
    "Stream": streams.Stream,
    "Event": streams.Event,
    "stream": streams.StreamContext,
    "current_stream": streams.current_stream,
    "default_stream": streams.default_stream,
    "set_stream": streams.set_stream,
    "CUDAGraph": graphs.CUDAGraph,
    "graph": graphs.graph,
    "graph_pool_handle": graphs.graph_pool_handle,
    "is_current_stream_capturing": lambda: streams.current_stream().capture is not None,
}


def _distinct(function):
    """Dynamo, which optimizers import, refuses to find one function under two of torch's names."""
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def replace_in_torch():
    for module, replacements in ((torch.cuda, _BOTH | _CUDA), (torch.accelerator, _BOTH | _ACCELERATOR)):
        for name, replacement in replacements.items():
            setattr(module, name, replacement if isinstance(replacement, type) else _distinct(replacement))
    torch.Generator = Generator
    # `Module.to` would otherwise assign to `.data`, which can't turn a parameter into a subclass.
    torch.__future__.set_swap_module_params_on_conversion(True)
