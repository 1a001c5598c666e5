"""Runs every check that applies, in an order in which a failure explains those after it."""

from collections.abc import Generator, Iterator
from functools import partial

import torch

from msa_core.attention.interface import DEFAULT_BLOCK_SIZE
from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.config import DecoderConfig
from msa_core.runtime.device import pick_dtype
from msa_core.selftest.attention import Heads
from msa_core.selftest.operators import MSA_4B, ModelShape
from msa_server.doctor import collective, driver, graph, memory, question, routing, speed
from msa_server.doctor.check import Check, failed, run_check
from msa_server.doctor.cpu_kernels import check_cpu_kernels
from msa_server.doctor.gpu_kernels import check_gpu_kernels
from msa_server.launcher.defaults import default_model
from msa_server.progress import open_checkpoint

_MODEL_REMEDY = "Name a checkpoint's folder, or a model that the hub has, with --model"


def examine(model: str | None, revision: str | None, device_names: str) -> Iterator[Check]:
    """If the devices can't be used, the other checks run on the CPU. Without a model, kernels get MSA-4B's shape."""
    devices = yield from _check_devices(device_names)
    device = devices[0]
    checkpoint = yield from _check_model(model or default_model(device.type), revision)
    config = DecoderConfig.of(checkpoint) if checkpoint else None
    if config:
        yield run_check("memory", partial(memory.check_memory, config, device), memory.REMEDY)
    yield from _check_kernels(config, device)
    if len(devices) > 1:
        yield run_check("collective", partial(collective.check_collective, devices), collective.REMEDY)
    if checkpoint:
        yield (answered := run_check("question", partial(question.check_question, checkpoint, device), question.REMEDY))
        if answered.ok:
            yield run_check("speed", partial(speed.check_speed, checkpoint, device), speed.REMEDY)


def _check_devices(names: str) -> Generator[Check, None, list[torch.device]]:
    try:
        devices = driver.find_devices(names)
        found = driver.check_driver(devices)
    except Exception as error:
        yield failed("driver", error, driver.REMEDY)
        return [torch.device("cpu")]
    yield Check("driver", True, found)
    return devices


def _check_model(model: str, revision: str | None) -> Generator[Check, None, Checkpoint | None]:
    try:
        checkpoint = open_checkpoint(model, revision)
        config = DecoderConfig.of(checkpoint)
    except Exception as error:
        yield failed("model", error, _MODEL_REMEDY)
        return None
    kind = "native" if checkpoint.native else "adapted"
    yield Check("model", True, f"{model}: {config.parameters / 1e6:,.1f}M parameters in {config.depth} layers, {kind}")
    return checkpoint


def _check_kernels(config: DecoderConfig | None, device: torch.device) -> Iterator[Check]:
    shape = _shape_of(config) if config else MSA_4B
    dtype = pick_dtype("auto", config.stored_dtype if config else "bfloat16", device)
    yield from check_gpu_kernels(shape, dtype, device) if device.type == "cuda" else check_cpu_kernels()
    for name, int8 in (("kernel: routing", False), ("kernel: routing, int8 keys", True)):
        yield run_check(name, partial(routing.check_routing, shape, dtype, int8, device), routing.REMEDY)
    if device.type == "cuda":
        yield run_check("graph", partial(graph.check_graph, shape, dtype, device), graph.REMEDY)


def _shape_of(config: DecoderConfig) -> ModelShape:
    heads = Heads(config.heads, config.kv_heads, config.head_dim)
    return ModelShape(config.hidden_size, config.mlp_size, heads, DEFAULT_BLOCK_SIZE)
