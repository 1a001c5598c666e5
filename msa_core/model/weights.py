"""Reads tensors by name from one or many safetensors files."""

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from msa_core.checkpoint import Checkpoint
from msa_core.errors import Corrupt
from msa_core.kernels.library import kernels
from msa_core.model.linear import FloatLinear, Int8Linear, Linear
from msa_core.pages import Arena
from msa_core.quantization import round_rows


class Weights:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, int8: bool = False) -> None:
        """`int8` rounds the weights of linear layers, and is for float32 on a CPU."""
        self.int8 = int8
        # What multiplies them.
        self.kernels = kernels() if int8 else None
        self._arena = Arena()
        self.device = device
        self.dtype = dtype
        self._model = checkpoint.name
        self._files = {}
        for path in checkpoint.weight_files:
            try:
                file = safe_open(path, framework="pt")
            except SafetensorError as error:
                raise Corrupt(f"{path} isn't a whole safetensors file: {error}") from None
            self._files.update(dict.fromkeys(file.keys(), file))

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise Corrupt(f"the weights of {self._model} lack {name}")
        tensor: Tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape:
            raise Corrupt(f"{name} of {self._model} is {list(tensor.shape)}; its config says {list(shape)}")
        return tensor.to(self.device, self.dtype, copy=True)

    def linear(self, inputs: int, outputs: dict[str, int]) -> Linear:
        """The named projections of one input, fused into one product."""
        weight = torch.cat([self.tensor(f"{name}.weight", size, inputs) for name, size in outputs.items()])
        if not any(f"{name}.bias" in self._files for name in outputs):
            return self.linear_of(weight)
        return self.linear_of(weight, torch.cat([self.tensor(f"{name}.bias", size) for name, size in outputs.items()]))

    def linear_of(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        if not self.int8:
            return FloatLinear(weight, bias)
        codes, scales = round_rows(weight)
        if self.kernels:
            return Int8Linear(self.kernels, self._arena, codes, scales, bias)
        return FloatLinear(codes * scales, bias)
