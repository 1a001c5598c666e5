"""Reads tensors by name from one or many safetensors files."""

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from msa_core.checkpoint import Checkpoint
from msa_core.errors import Corrupt
from msa_core.model.linear import Linear


class Weights:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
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
            return Linear(weight)
        return Linear(weight, torch.cat([self.tensor(f"{name}.bias", size) for name, size in outputs.items()]))
