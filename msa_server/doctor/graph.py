"""Whether a CUDA graph of a decode step's attention follows its inputs from one replay to the next."""

from dataclasses import fields

import torch
from torch import Tensor
from torch.testing import assert_close

from msa_core.attention.interface import AttentionBackend
from msa_core.attention.pytorch import TorchAttention
from msa_core.attention.triton import TritonAttention
from msa_core.kernels import ops
from msa_core.selftest.attention import MEMORY_LAYER, PagedExample, RunShape, fused_example, paged_example
from msa_core.selftest.operators import ModelShape, rounding_tolerance
from msa_server.doctor.check import Failure

REMEDY = "Update the driver, or serve with --attention torch, which uses no graphs"
# The same longest run gives both batches tensors of the same shapes.
_CAPTURED = (RunShape(1, 3), RunShape(1, 0), RunShape(1, 900, 40))
_REPLAYED = (RunShape(1, 900, 40), RunShape(1, 130, 7), RunShape(1, 0))


def check_graph(shape: ModelShape, dtype: torch.dtype, device: torch.device) -> str:
    if not ops.has_triton(device):
        raise Failure("only Triton's attention can be captured. Mend the failure of `kernels` first")
    cpu = torch.device("cpu")
    buffers = paged_example(_CAPTURED, shape.heads, shape.block_size, dtype, False, device)
    changed = paged_example(_REPLAYED, shape.heads, shape.block_size, dtype, False, cpu)
    _, kv = fused_example(len(_CAPTURED), shape.heads, dtype, device)
    changed_kv = -kv.cpu()
    attention = TritonAttention(shape.block_size)

    with torch.cuda.device(device):
        _step(attention, buffers, kv)  # Kernels can't be compiled during a capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
            attended = _step(attention, buffers, kv)
        kv.copy_(changed_kv)
        _overwrite(buffers, changed)
        graph.replay()

    expected = _step(TorchAttention(shape.block_size), changed, changed_kv)
    tolerance = rounding_tolerance(dtype)
    assert_close(attended.cpu(), expected, atol=tolerance, rtol=tolerance)
    return "a replay with other lengths, block tables and KV equals PyTorch"


def _step(attention: AttentionBackend, example: PagedExample, kv: Tensor) -> Tensor:
    attention.store(kv, example.cache, example.metadata.slots)
    return attention.paged(example.q, example.cache, MEMORY_LAYER, example.metadata)


def _overwrite(buffers: PagedExample, source: PagedExample) -> None:
    buffers.cache.copy_(source.cache)
    for field in fields(buffers.metadata):
        buffer = getattr(buffers.metadata, field.name)
        if isinstance(buffer, Tensor):
            buffer.copy_(getattr(source.metadata, field.name))
