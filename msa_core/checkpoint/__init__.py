"""Finds a checkpoint's files and reads what every role needs from them, without torch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from msa_core.checkpoint import hub
from msa_core.errors import InvalidArgument, NotFound, Unavailable, Unsupported, quoted
from msa_core.routing import Reductions

MODEL_TYPES = ("msa", "qwen3", "qwen2", "llama")
_DOWNLOADS = ["*.json", "model*.safetensors", "*.jinja"]
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class NativeRouting:
    """The `msa_config` of a native checkpoint."""

    layers: tuple[int, ...]
    top_k: int
    chunk_tokens: int
    reductions: Reductions
    decoupled: bool
    cosine: bool

    @classmethod
    def parse(cls, settings: dict[str, Any], depth: int) -> Self:
        for key, supported in (("decouple_pooling_mode", "mean"), ("rewrite_position", True)):
            if settings.get(key, supported) != supported:
                raise Unsupported(f"msa_config.{key} = {settings[key]!r} isn't supported")
        spec = str(settings["router_layer_idx"])
        layers = range(depth) if spec == "all" else sorted({int(part) for part in spec.split(",")})
        if not 0 <= layers[0] <= layers[-1] < depth:
            raise InvalidArgument(f"msa_config.router_layer_idx {quoted(spec)} is outside {depth} layers")
        return cls(
            layers=tuple(layers),
            top_k=int(settings.get("doc_top_k") or settings.get("top_k_docs") or 16),
            chunk_tokens=int(settings["pooling_kernel_size"]),
            reductions=Reductions(*(settings[f"{axis}_reduce_method"] for axis in ("head", "query", "chunk"))),
            decoupled=bool(settings.get("decouple_router")),
            cosine=settings.get("aux_loss_method") == "INFONCE",
        )


class Architecture:
    """What a config.json tells, of a model that we serve."""

    ADAPTED_CHUNK_TOKENS = 64

    def __init__(self, config: dict[str, Any], name: str) -> None:
        self.name = name
        self.config = config
        _require_architecture(self.config, name)
        try:
            self.depth = int(self.config["num_hidden_layers"])
            self.hidden_size = int(self.config["hidden_size"])
            self.vocabulary = int(self.config["vocab_size"])
            self.max_positions = int(self.config["max_position_embeddings"])
            is_native = self.config["model_type"] == "msa"
            self.native = NativeRouting.parse(self.config["msa_config"], self.depth) if is_native else None
        except KeyError as error:
            raise InvalidArgument(f"the config.json of {name} lacks {error}") from None
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"the config.json of {name} has a bad value: {error}") from None
        self.chunk_tokens = self.native.chunk_tokens if self.native else self.ADAPTED_CHUNK_TOKENS

    @staticmethod
    def find(model: str, revision: str | None = None) -> "Architecture":
        """Downloads no weights."""
        if (folder := _local_folder(model)) is None:
            try:
                folder = hub.cached(model, revision, ["config.json"])
            except Unavailable:
                folder = hub.download(model, revision, ["config.json"])
        return Architecture(read_json(folder / "config.json"), model)


class Checkpoint(Architecture):
    """A folder in Hugging Face layout."""

    def __init__(self, folder: Path, name: str, revision: str | None = None) -> None:
        super().__init__(read_json(folder / "config.json"), name)
        self.folder = folder
        self.revision = revision
        self.weight_files = _weight_files(folder)
        for path in (*self.weight_files, folder / "tokenizer.json"):
            if not path.is_file():
                raise NotFound(f"the checkpoint {name} has no {path.name}")

    @classmethod
    def open(cls, model: str, revision: str | None = None, on_progress: hub.OnProgress | None = None) -> Self:
        """`model` is a folder or a hub name. A copy in the hub's cache is used without going online."""
        if folder := _local_folder(model):
            return cls(folder, model)
        try:
            return cls(hub.cached(model, revision, _DOWNLOADS), model, revision)
        except (NotFound, Unavailable):
            # The config comes first, so that an unsupported model is refused before its weights load.
            _require_architecture(read_json(hub.download(model, revision, ["config.json"]) / "config.json"), model)
            return cls(hub.download(model, revision, _DOWNLOADS, on_progress), model, revision)

    @property
    def eos_token_ids(self) -> frozenset[int]:
        path = self.folder / "generation_config.json"
        found: set[int] = set()
        for config in (self.config, read_json(path) if path.is_file() else {}):
            ids = config.get("eos_token_id")
            found.update([ids] if isinstance(ids, int) else ids or [])
        return frozenset(found)

    def require_tokens(self, token_ids: Sequence[int]) -> None:
        """One bad id would fail a whole batch, and on CUDA the whole process."""
        if not token_ids:
            raise InvalidArgument("the prompt is empty")
        if min(token_ids) < 0 or max(token_ids) >= self.vocabulary:
            raise InvalidArgument(f"token ids must be between 0 and {self.vocabulary - 1}")

    def require_positions(self, count: int) -> None:
        if count > self.max_positions:
            raise InvalidArgument(
                f"the prompt is too long: it takes {count} tokens, and the model's limit is {self.max_positions}"
            )


def _local_folder(model: str) -> Path | None:
    """None for a hub name."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if model.startswith((".", "/", "~")) or model.count("/") > 1 or folder.exists():
        raise NotFound(f"there is no model folder {quoted(model, 200)}")
    return None


def _require_architecture(config: dict[str, Any], name: str) -> None:
    if (model_type := config.get("model_type")) not in MODEL_TYPES:
        raise Unsupported(
            f"{name} has the architecture {model_type!r}; the supported ones are {', '.join(MODEL_TYPES)}"
        )
    if config.get("quantization_config"):
        raise Unsupported(f"{name} has a quantization_config; quantised checkpoints aren't supported")


def _weight_files(folder: Path) -> list[Path]:
    if not (folder / _INDEX).is_file():
        return [folder / "model.safetensors"]
    names = {Path(name).name for name in read_json(folder / _INDEX).get("weight_map", {}).values()}
    return [folder / name for name in sorted(names)]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise NotFound(f"{path.parent} has no {path.name}, so it isn't a checkpoint") from None
    except ValueError as error:
        raise InvalidArgument(f"{path} isn't valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InvalidArgument(f"{path} must hold a JSON object")
    return content
