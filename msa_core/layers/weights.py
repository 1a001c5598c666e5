"""Reads tensors by name from one or many safetensors files."""

from collections.abc import Mapping

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.encoder_files import EncoderFiles
from msa_core.distributed.partition import Cut
from msa_core.errors import Corrupt
from msa_core.kernels.library import kernels
from msa_core.kernels.quantization import round_rows
from msa_core.layers.linear import FloatLinear, Linear, RoundedLinear
from msa_core.runtime.pages import Arena


class Weights:
    def __init__(
        self, checkpoint: Checkpoint | EncoderFiles, device: torch.device, dtype: torch.dtype, bits: int = 0
    ) -> None:
        """With `bits`, 8 or 4, linear layers are rounded to so many. That is for float32 on a CPU."""
        self.bits = bits
        # What multiplies them.
        self.kernels = kernels() if bits else None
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
        return self.stored(name, shape).to(self.device, self.dtype, copy=True)

    def linear(self, cuts: Mapping[str, Cut]) -> Linear:
        """The named projections of one input, fused into one product."""
        [columns, *_] = (cut.columns for cut in cuts.values())
        weights = [self.stored(f"{name}.weight", (cut.outputs, cut.inputs))[cut.rows] for name, cut in cuts.items()]
        bias = None
        if not columns.start and any(f"{name}.bias" in self._files for name in cuts):  # A sum takes it only once.
            bias = torch.cat([self.tensor(f"{name}.bias", cut.outputs)[cut.rows] for name, cut in cuts.items()])
        return self._linear(
            weights[0] if self.bits and len(weights) == 1 else torch.cat(weights), bias, columns, self.bits
        )

    def linear_of(self, weight: Tensor, bias: Tensor | None = None, is_head: bool = False) -> Linear:
        """An output head keeps 8 bits, since its errors go straight into the logits."""
        return self._linear(weight, bias, slice(None), 8 if self.bits and is_head else self.bits)

    def _linear(self, weight: Tensor, bias: Tensor | None, columns: slice, bits: int) -> Linear:
        if not bits:
            return FloatLinear(weight[:, columns].to(self.device, self.dtype).contiguous(), bias)
        if self.kernels:
            return RoundedLinear(self.kernels, self._arena, bits, weight, bias, columns)
        codes, scales = round_rows(weight)  # Whole rows, so that ranks round as one would.
        return FloatLinear(codes[:, columns] * scales, bias)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def stored(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """As it lies in its file, which is mapped and not read."""
        if name not in self._files:
            raise Corrupt(f"the weights of {self._model} lack {name}")
        tensor: Tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape:
            raise Corrupt(f"{name} of {self._model} is {list(tensor.shape)}; its config says {list(shape)}")
        return tensor
