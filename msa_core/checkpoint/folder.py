"""Finds a checkpoint's files, in a folder or on the hub."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from safetensors import safe_open

from msa_core.checkpoint import gguf, hub
from msa_core.checkpoint.architecture import TUNED_TYPES, Architecture
from msa_core.errors import InvalidArgument, NotFound, Unavailable, quoted

DOWNLOADS = ["*.json", "model*.safetensors", "*.jinja"]
_INDEX = "model.safetensors.index.json"


class Checkpoint(Architecture):
    """A folder in Hugging Face layout."""

    def __init__(self, folder: Path, name: str, revision: str | None = None, source: Path | None = None) -> None:
        super().__init__(read_json(folder / "config.json"), name)
        self.folder = folder
        self.revision = revision
        # The GGUF file that the folder was unpacked from.
        self.source = source
        self.weight_files = weight_files_in(folder)
        for path in (*self.weight_files, folder / "tokenizer.json"):
            if not path.is_file():
                raise NotFound(f"the checkpoint {name} has no {path.name}")

    @classmethod
    def open(cls, model: str, revision: str | None = None, on_progress: hub.OnProgress | None = None) -> Self:
        """`model` is a folder, a GGUF file or a hub name. A copy in the hub's cache is used without going online."""
        if gguf.is_gguf(model):
            source = gguf.find(model, revision, on_progress)
            return cls(gguf.unpacked(source), model, revision, source)
        if folder := local_folder(model):
            return cls(folder, model)
        try:
            return cls(hub.cached(model, revision, DOWNLOADS), model, revision)
        except (NotFound, Unavailable):
            # The config comes first, so that an unsupported model is refused before its weights load.
            Architecture(read_json(hub.download(model, revision, ["config.json"]) / "config.json"), model)
            return cls(hub.download(model, revision, DOWNLOADS, on_progress), model, revision)

    @cached_property
    def has_mtp(self) -> bool:
        declared = self.config.get("num_nextn_predict_layers") or self.config.get("num_mtp_layers")
        quantisation = (self.config.get("quantization_config") or {}).get("quant_method")
        if not declared or self.config["model_type"] in TUNED_TYPES or quantisation == "compressed-tensors":
            return False
        names = (name for path in self.weight_files for name in safe_open(path, "numpy").keys())  # noqa: SIM118
        return any(name.startswith((f"model.layers.{self.depth}.", "mtp", "model.mtp")) for name in names)

    @property
    def eos_token_ids(self) -> frozenset[int]:
        path = self.folder / "generation_config.json"
        found: set[int] = set()
        for config in (self.config, read_json(path) if path.is_file() else {}):
            ids = config.get("eos_token_id")
            found.update([ids] if isinstance(ids, int) else ids or [])
        return frozenset(found)


def read_architecture(model: str, revision: str | None = None) -> Architecture:
    """Of a folder or a hub name. Downloads no weights, but for a GGUF file's."""
    if gguf.is_gguf(model):
        return Checkpoint.open(model, revision)
    folder = local_folder(model)
    if folder is None:
        try:
            folder = hub.cached(model, revision, ["config.json"])
        except Unavailable:
            folder = hub.download(model, revision, ["config.json"])
    return Architecture(read_json(folder / "config.json"), model)


def local_folder(model: str) -> Path | None:
    """None for a hub name."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if model.startswith((".", "/", "~")) or model.count("/") > 1 or folder.exists():
        raise NotFound(f"there is no model folder {quoted(model, 200)}")
    return None


def weight_files_in(folder: Path) -> list[Path]:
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
