"""Reads LoRA adapters in PEFT's format."""

import hashlib
import math
import re
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from msa_core.checkpoint import read_json
from msa_core.checkpoint.config import DecoderConfig
from msa_core.distributed.partition import Partition
from msa_core.errors import Corrupt, InvalidArgument, NotFound, Unsupported, quoted

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
# Settings under which the same tensors would mean something else.
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
)
# These begin by changing the base model's weights, so they fit only that changed model.
_ALTERING = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Adapter:
    def __init__(self, folder: Path, config: DecoderConfig) -> None:
        self._about = f"the adapter in {folder}"
        if not (folder / _CONFIG).is_file() or not (folder / _WEIGHTS).is_file():
            raise NotFound(f"{folder} isn't a LoRA adapter, which has {_CONFIG} and {_WEIGHTS}")
        settings, data = read_json(folder / _CONFIG), (folder / _WEIGHTS).read_bytes()
        self._require_supported(settings)
        try:
            tensors = safetensors.torch.load(data)
        except (SafetensorError, KeyError) as error:
            raise Corrupt(f"{folder / _WEIGHTS} isn't a whole safetensors file: {error}") from None

        # By projection: A [rank, inputs], and B [outputs, rank] times the adapter's scale.
        self.factors: dict[str, tuple[Tensor, Tensor]] = {}
        cuts = {name: cut for fused in Partition().products(config) for name, cut in fused.items()}
        scales = []
        for name, cut in ((f"model.layers.{i}.{name}", cut) for i in range(config.depth) for name, cut in cuts.items()):
            a, b = (tensors.pop(f"base_model.model.{name}.lora_{half}.weight", None) for half in "AB")
            if a is None and b is None:
                continue
            if a is None or b is None or a.shape[1:] != (cut.inputs,) or b.shape != (cut.outputs, len(a)) or not len(a):
                raise InvalidArgument(f"{self._about} doesn't fit this model's {name}")
            scales.append(self._scale(settings, name, len(a)))
            self.factors[name] = (a.float(), b.float() * scales[-1])
        if tensors or not self.factors:
            what = f"has {quoted(min(tensors), 200)}" if tensors else "is empty"
            raise Unsupported(f"{self._about} {what}; only the projections of this model's layers can be adapted")
        if not all(half.isfinite().all() for pair in self.factors.values() for half in pair):
            raise Corrupt(f"{self._about} is damaged: not all of its numbers are finite")
        # Caches go by this and not by the name, which may be given to other weights later.
        self.digest = hashlib.sha256(data + repr(scales).encode()).hexdigest()

    def _require_supported(self, settings: dict[str, Any]) -> None:
        if settings.get("peft_type") != "LORA":
            raise Unsupported(f"{self._about} has the peft_type {quoted(str(settings.get('peft_type')))}, not LORA")
        used = [name for name in _UNSUPPORTED if settings.get(name)]
        used += [name for name in _ALTERING if str(settings.get("init_lora_weights")).lower().startswith(name)]
        if used:
            raise Unsupported(f"{self._about} uses {used[0]}, which isn't supported")

    def _scale(self, settings: dict[str, Any], name: str, rank: int) -> float:
        try:
            patterns = dict(settings.get("alpha_pattern") or {})
            own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", name))
            alpha = float(next(own, settings.get("lora_alpha", 8)))
        except (TypeError, ValueError, OverflowError, re.error) as error:
            raise InvalidArgument(f"{self._about} has a bad lora_alpha or alpha_pattern: {error}") from None
        return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def open_adapters(given: str | None, config: DecoderConfig) -> dict[str, Adapter]:
    """`given` is NAME=FOLDER with commas between."""
    adapters = {}
    for entry in filter(None, map(str.strip, (given or "").split(","))):
        name, _, folder = entry.partition("=")
        if not folder or not _NAME.fullmatch(name) or name in adapters or name == "default":
            raise InvalidArgument(
                f"each of --adapters is NAME=FOLDER, with a name of its own, not {quoted(entry, 200)}"
            )
        adapters[name] = Adapter(Path(folder).expanduser(), config)
    return adapters
