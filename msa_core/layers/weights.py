"""Reads tensors by name from one or many safetensors files."""

from collections.abc import Mapping
from functools import cached_property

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

HEAD = "lm_head"
_DOWN = "down_proj.weight"
_DELICATE_SHARE = 1 / 8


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
        fused = weights[0] if self.bits and len(weights) == 1 else torch.cat(weights)
        return self.linear_of(next(iter(cuts)), fused, bias, columns)

    def linear_of(self, name: str, weight: Tensor, bias: Tensor | None = None, columns: slice = slice(None)) -> Linear:
        bits = 8 if self.bits == 4 and name.startswith(self._delicate) else self.bits
        if not bits:
            return FloatLinear(weight[:, columns].to(self.device, self.dtype).contiguous(), bias)
        if self.kernels:
            return RoundedLinear(self.kernels, self._arena, bits, weight, bias, columns)
        codes, scales = round_rows(weight)  # Whole rows, so that ranks round as one would.
        return FloatLinear(codes[:, columns] * scales, bias)

    @cached_property
    def _delicate(self) -> tuple[str, ...]:
        """The parts that keep 8 bits among weights of 4: the head, and the MLPs with the most outlying weights.

        Those few MLPs make and cancel the huge activations of a text's first tokens. In SmolLM2-1.7B, rounding
        three of them to 4 bits does half of the harm of rounding everything.
        """

        def peak(name: str) -> float:
            weight = self._files[name].get_tensor(name).float()
            return float(weight.abs().max() / weight.square().mean().sqrt())

        downs = sorted((name for name in self._files if name.endswith(f".mlp.{_DOWN}")), key=peak, reverse=True)
        return HEAD, *(name.removesuffix(_DOWN) for name in downs[: round(_DELICATE_SHARE * len(downs))])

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
