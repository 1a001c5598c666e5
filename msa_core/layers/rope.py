"""Rotary position embeddings."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rotation(NamedTuple):
    """The angles of a batch's positions, computed once and applied at every layer."""

    cos: Tensor  # [tokens, 1, head size]
    signed_sin: Tensor  # the same, with the first half negated


class Rope:
    def __init__(self, settings: dict[str, Any], head_dim: int, device: torch.device, dtype: torch.dtype) -> None:
        frequencies = 1.0 / settings["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
        if settings["rope_type"] == "llama3":
            frequencies = _stretch_long_waves(frequencies, settings)
        self._frequencies: Tensor = frequencies.to(device)
        self._dtype = dtype

    def at(self, positions: Tensor) -> Rotation:
        angles = positions[:, None, None].float() * self._frequencies
        cos, sin = angles.cos().to(self._dtype), angles.sin().to(self._dtype)
        return Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))


def _stretch_long_waves(frequencies: Tensor, settings: dict[str, Any]) -> Tensor:
    """Llama 3: waves with few turns in the original context slow by `factor`, with a ramp between."""
    turns = frequencies * settings["original_max_position_embeddings"] / (2 * math.pi)
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / settings["factor"], frequencies, kept)
