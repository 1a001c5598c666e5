"""A tensor that calls itself `cuda` and keeps its values in a CPU tensor, and the way of an operation on it."""

import math

import torch
from torch import Tensor

from tests.stand_in import copies, rules
from tests.stand_in.backend import copy_layout, device_index
from tests.stand_in.counters import count
from tests.stand_in.faults import require_healthy
from tests.stand_in.memory import allocation_of, memory_of
from tests.stand_in.streams import current_stream

aten = torch.ops.aten
_CPU = torch.device("cpu")


class DeviceTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, index):
        # A view is an inference tensor if its base is, whatever the mode.
        if values.is_inference() != torch.is_inference_mode_enabled():
            with torch.inference_mode(values.is_inference()):
                return cls(values, index)
        allocation = allocation_of(values, index)
        tensor = Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=torch.device("cuda", index),
        )
        tensor._host_values = values
        tensor._allocation = allocation
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, *args, **(kwargs or {}))

    def numpy(self, *, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")

    def tolist(self):
        return self.detach().cpu().tolist()

    def data_ptr(self):
        return self._host_values.data_ptr()

    def untyped_storage(self):
        return self._host_values.untyped_storage()

    def record_stream(self, stream):
        """Memory here is never reused while anything refers to it, so there is nothing to defer."""

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __format__(self, spec):
        return format(self.item(), spec) if self.dim() == 0 else repr(self)

    def __repr__(self):
        return f"{repr(self._host_values)[:-1]}, device='{self.device}')"


def dispatch(func, /, *args, **kwargs):
    """Runs any operation that has a tensor on a device, or makes one."""
    operation = rules.describe(func)
    if operation.is_composite:
        return func._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    if operation.is_view:
        return _view(operation, args, kwargs)
    require_healthy()
    if func is aten.copy_.default and args[0].device != getattr(args[1], "device", args[0].device):
        return _copy(*args, **kwargs)
    target = kwargs.get("device")
    if func is aten._to_copy.default and target is not None and target != args[0].device:
        # Torch's own definition allocates the result, pinned if the copy isn't to block, and calls `copy_`.
        return func._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
    if target is not None and target.type != "cuda":
        return func(*_unwrap(args, []), **kwargs)
    return _launch(operation, args, kwargs)


def _view(operation, args, kwargs):
    base = args[0]
    result = operation.run(*_unwrap(args, []), **kwargs)
    if operation.written:
        _follow_layout(base)
        return base
    return _wrap(result, base._allocation.memory.index, [])


def _copy(target, source, non_blocking=False):
    on_device = source if source.is_cuda else target
    stream = current_stream(on_device.device)
    if target.numel() == 0:
        return target
    _note_uses(stream, [on_device])
    if target.is_cuda and source.is_cuda:
        stream.wait_stream(current_stream(target.device))
        count("launches")
        stream.advance()
        target._host_values.copy_(source._host_values)
        current_stream(target.device).wait_stream(stream)
    elif target.is_cuda:
        copies.upload(target._host_values, source, stream, non_blocking)
        if non_blocking and source.is_pinned():
            _note_first_contents(target, stream)
    else:
        copies.download(target, source._host_values, stream, non_blocking)
    return target


def _launch(operation, args, kwargs):
    must_wait = rules.waits(operation, args, kwargs)
    if operation.is_indexing and args[0].is_cuda:
        args = _upload_indices(args)
    tensors = []
    host_args = _unwrap(args, tensors)
    host_kwargs = {name: _unwrap(value, tensors) for name, value in kwargs.items()}
    written = _written(operation, args, kwargs)
    if kwargs.get("device") is None:
        index = _common_device(operation, tensors, written)
    else:
        index = device_index(kwargs["device"])
        host_kwargs["device"] = _CPU
    rules.require_supported(operation, args, kwargs, tensors)
    stream = current_stream(index)
    if operation.is_empty:
        _require_room(operation, args, kwargs, index)
    else:
        _note_uses(stream, tensors)
    if must_wait:
        stream.synchronize(operation.name)

    if stream.capture:
        result = _record(stream.capture, operation, args, host_kwargs, written)
    else:
        result = rules.run_kernel(operation, host_args, host_kwargs)
    for tensor in written:
        _follow_layout(tensor)
    made = []
    if operation.returns_written:
        result = written[0] if len(written) == 1 else tuple(written)
    else:
        result = _wrap(result, index, made)

    if stream.capture:
        stream.capture.made.update((tensor._allocation, tensor._host_values) for tensor in made)
    elif not operation.is_empty:
        count("launches")
        moment = stream.advance()
        for tensor in made:
            tensor._allocation.made_at = moment
    return result


def _record(capture, operation, args, host_kwargs, written):
    # A kernel takes a CPU scalar by value, so a replay doesn't see later changes to it.
    args = [each.clone() if isinstance(each, Tensor) and each.is_cpu else each for each in args]
    protected = [tensor._host_values for tensor in written if tensor._allocation not in capture.made]
    return capture.record(operation, _unwrap(args, []), host_kwargs, protected)


def _require_room(operation, args, kwargs, index):
    """Before the host tries to provide, and to fill, what may be far more than it has."""
    if operation.name == "empty":
        size = math.prod(args[0]) * (kwargs.get("dtype") or torch.get_default_dtype()).itemsize
        if size > memory_of(index).limit:
            memory_of(index).require_room(size)


def _upload_indices(args):
    """CUDA accepts indices from the host, and a number to store at them, by way of blocking copies."""
    if rules.is_masked_fill(args):
        return args
    device = args[0].device
    indices = [index.to(device) if index is not None and index.is_cpu else index for index in args[1]]
    rest = [each.to(device) if isinstance(each, Tensor) and each.dim() == 0 else each for each in args[2:]]
    return args[0], indices, *rest


def _common_device(operation, tensors, written):
    """Only a CPU scalar that a built-in operation reads may be elsewhere."""
    first = next(tensor for tensor in tensors if type(tensor) is DeviceTensor)
    memory = first._allocation.memory
    for tensor in tensors:
        if type(tensor) is DeviceTensor:
            fits = tensor._allocation.memory is memory
        else:
            fits = tensor.dim() == 0 and not operation.is_custom and not any(tensor is each for each in written)
        if not fits:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{first.device} and {tensor.device}! (in {operation.name})"
            )
    return memory.index


def _note_uses(stream, tensors):
    for tensor in tensors:
        if type(tensor) is not DeviceTensor:
            continue
        if stream.capture:
            stream.capture.note_use(tensor._allocation)
        else:
            stream.require_ready(tensor._allocation)


def _note_first_contents(target, stream):
    """Streams may work on different parts of one allocation at once, so only a copy that fills it counts."""
    if not stream.capture and target.nbytes == target.untyped_storage().nbytes():
        target._allocation.made_at = stream.advance()


def _written(operation, args, kwargs):
    tensors = []
    for position, name in operation.written:
        _unwrap(args[position] if position < len(args) else kwargs.get(name), tensors)
    return tensors


def _follow_layout(tensor):
    """After an operation that may have resized or transposed the values in place."""
    values = tensor._host_values
    if values.shape != tensor.shape or values.stride() != tensor.stride():
        copy_layout(tensor, values)
        tensor._allocation = allocation_of(values, tensor.device.index)
        tensor._allocation.resize(values.untyped_storage().nbytes())


def _unwrap(value, tensors):
    """Puts the host's values in place of each device tensor, and adds every tensor that it meets to `tensors`."""
    kind = type(value)
    if kind is list or kind is tuple:
        return [_unwrap(each, tensors) for each in value]
    if isinstance(value, Tensor):
        tensors.append(value)
    return value._host_values if kind is DeviceTensor else value


def _wrap(value, index, tensors):
    """The reverse of `_unwrap`."""
    if isinstance(value, Tensor):
        tensors.append(DeviceTensor(value, index))
        return tensors[-1]
    if isinstance(value, list | tuple):
        return type(value)([_wrap(each, index, tensors) for each in value])
    return value
