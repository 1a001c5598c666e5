"""How CUDA's operations differ from the CPU's: which it lacks or adds, which wait, and which fail on the device."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.stand_in import faults
from tests.stand_in.generators import is_on_device
from tests.stand_in.memory import poison

aten = torch.ops.aten

# The host needs a value from the device: the result itself, or its size.
_ALWAYS_WAIT = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "histc", "_linalg_check_errors"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
}
_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "mv", "addmv", "dot", "matmul", "linear", "einsum"}
_CPU_ONLY = re.compile(r"(quantized|onednn|mkldnn|mkl)::|.*(mkldnn|_for_cpu|_dyn_quant|::histogram)")
_DEVICE_ASSERT = re.compile(r"out of (DATA )?bounds|index out of range|probability tensor|invalid multinomial")
_INDEXING = {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_"}
# Composites that hide no wait and no copy. They run whole, which is faster than in their parts.
_RUN_WHOLE = {"linear", "matmul", "einsum", "softmax", "log_softmax", "rms_norm", "scaled_dot_product_attention"}
_EMPTY = {"empty", "empty_strided", "empty_like", "empty_permuted", "new_empty", "new_empty_strided"}


def _widened(product):
    return lambda a, b, out_dtype: product(a.float(), b.float()).to(out_dtype)


def _widening(softmax):
    return lambda x, dim, half_to_float: softmax(x.float() if half_to_float else x, dim, False)


_CUDA_ONLY = {
    aten.mm.dtype: _widened(torch.mm),
    aten.bmm.dtype: _widened(torch.bmm),
    aten._softmax.default: _widening(aten._softmax.default),
    aten._log_softmax.default: _widening(aten._log_softmax.default),
}


@dataclass(frozen=True)
class Operation:
    name: str
    # Takes and returns CPU tensors.
    run: Callable
    # The position and name of each argument that it writes to.
    written: tuple
    returns_written: bool
    # Whether it only describes memory, and so launches nothing.
    is_view: bool
    is_empty: bool
    is_indexing: bool
    is_composite: bool
    # One of the product's own operators, which launch Triton kernels on a GPU.
    is_custom: bool
    is_cpu_only: bool


@functools.cache
def describe(func):
    name = func.overloadpacket.__name__
    schema = func._schema
    is_custom = func.namespace == "msa"
    has_parts = func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    return Operation(
        name=name,
        run=(lambda *args, **kwargs: poison(func(*args, **kwargs))) if name in _EMPTY else _CUDA_ONLY.get(func, func),
        written=tuple((at, argument.name) for at, argument in enumerate(schema.arguments) if _is_written(argument)),
        returns_written=any(map(_is_written, schema.returns)),
        is_view=func.is_view or torch.Tag.inplace_view in func.tags or name in ("_unsafe_view", "is_pinned"),
        is_empty=name in _EMPTY,
        is_indexing=name in _INDEXING and not is_custom,
        is_composite=has_parts and not is_custom and name not in _RUN_WHOLE,
        is_custom=is_custom,
        is_cpu_only=bool(_CPU_ONLY.match(schema.name)),
    )


def _is_written(argument):
    return bool(argument.alias_info and argument.alias_info.is_write)


def require_supported(operation, args, kwargs, tensors):
    name = operation.name
    if operation.is_cpu_only:
        raise NotImplementedError(f"Could not run '{name}' with arguments from the 'CUDA' backend.")
    if operation.is_custom:
        return
    if name in _PRODUCTS and not (tensors[0].is_floating_point() or tensors[0].is_complex()):
        raise NotImplementedError(f"\"{name}_cuda\" not implemented for '{tensors[0].dtype}'")
    if name == "_int_mm" and (args[0].shape[0] <= 16 or args[1].shape[0] % 8 or args[1].shape[1] % 8):
        raise RuntimeError("_int_mm on CUDA needs more than 16 rows, and other sizes that are multiples of 8")
    generator = kwargs.get("generator")
    if generator is not None and not is_on_device(generator):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")


def waits(operation, args, kwargs):
    """Whether the host can't go on until the device has caught up."""
    name = operation.name
    if operation.is_custom:
        return False
    if operation.is_indexing:
        return any(_is_mask(index) and index.is_cuda for index in args[1]) and not is_masked_fill(args)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name in ("masked_fill", "masked_fill_", "index_fill", "index_fill_"):
        return isinstance(args[-1], torch.Tensor) and args[-1].is_cuda
    if name == "isin" and all(isinstance(each, torch.Tensor) for each in args[:2]):
        # Above this size torch sorts, and first finds the unique elements.
        return args[1].numel() >= 10 * args[0].numel() ** 0.145 and not kwargs.get("assume_unique")
    return name in _ALWAYS_WAIT


def is_masked_fill(args):
    """Whether an indexing operation is `x[mask] = number`, which torch runs without finding the mask's elements."""
    indices = [index for index in args[1] if index is not None]
    fills = len(args) > 2 and args[2].is_cpu and args[2].numel() == 1 and not any(args[3:4])
    return fills and len(indices) == 1 and _is_mask(indices[0]) and indices[0].is_cuda


def _is_mask(index):
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def is_device_assert(error):
    return bool(_DEVICE_ASSERT.search(str(error)))


def run_kernel(operation, args, kwargs):
    """An index that is out of range is an exception on the CPU, and fatal on a GPU."""
    try:
        return operation.run(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if not (is_device_assert(error) or operation.name == "_assert_async"):
            raise
        message = f"{faults.DEVICE_ASSERT} ({operation.name}: {error})"
        faults.inject_fatal_error(message)
        raise torch.AcceleratorError(message) from error
