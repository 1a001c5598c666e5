"""Finds the files of an encoder or a reranker, and pins them, without torch."""

from pathlib import Path
from typing import Any, Self

from msa_core.checkpoint import hub
from msa_core.checkpoint.digests import digest_of
from msa_core.checkpoint.folder import DOWNLOADS, local_folder, read_json, weight_files_in
from msa_core.errors import Mismatch, NotFound, Unavailable, Unsupported

# In place of a model's name, it turns that model off.
NONE = "none"
_MOST_TOKENS = 512
# RoBERTa's positions begin after these.
_RESERVED_POSITIONS = 2
# Those of sentence-transformers that we compute.
_MODULES = ("Transformer", "Pooling", "Normalize")
_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "lasttoken": "last"}


class EncoderFiles:
    """A folder as sentence-transformers saves one. A plain transformers model will do, and is pooled by the mean."""

    def __init__(self, folder: Path, name: str, commit: str = "") -> None:
        self.folder = folder
        self.name = name
        self.config = read_json(folder / "config.json")
        self.weight_files = weight_files_in(folder)
        files = [*self.weight_files, folder / "config.json", folder / "tokenizer.json"]
        for path in files:
            if not path.is_file():
                raise NotFound(f"the model {name} has no {path.name}")
        # Another machine fetches the same commit, and checks the hash.
        self.pin = f"{digest_of(files)}@{commit}".rstrip("@")

    @classmethod
    def open(cls, name: str, pin: str = "", on_progress: hub.OnProgress | None = None) -> Self:
        """`name` is a folder or a hub name. With a `pin`, raises unless the files are those that it was made of."""
        digest, _, commit = pin.partition("@")
        folder = local_folder(name)
        files = cls(folder, name) if folder else cls._from_hub(name, commit or None, on_progress)
        if not files.pin.startswith(digest):
            raise Mismatch(f"the model {name} has changed since the bank was made; `msa reindex` takes it as it is now")
        return files

    @classmethod
    def _from_hub(cls, name: str, commit: str | None, on_progress: hub.OnProgress | None) -> Self:
        try:
            folder = hub.cached(name, commit, DOWNLOADS)
            return cls(folder, name, folder.name)
        except (NotFound, Unavailable):
            folder = hub.download(name, commit, DOWNLOADS, on_progress)
            return cls(folder, name, folder.name)

    @property
    def max_tokens(self) -> int:
        positions = self.config.get("max_position_embeddings", _MOST_TOKENS + _RESERVED_POSITIONS)
        trained = self._optional("sentence_bert_config.json").get("max_seq_length") or _MOST_TOKENS
        return int(min(_MOST_TOKENS, trained, positions - _RESERVED_POSITIONS))

    @property
    def pooling(self) -> str:
        """cls, mean or last."""
        settings = self._optional("1_Pooling/config.json")
        named = (short for key, short in _POOLINGS.items() if settings.get(f"pooling_mode_{key}"))
        return next(named, "mean")

    @property
    def prefixes(self) -> tuple[str, str]:
        """What the model was trained to find before a question, and before a passage."""
        prompts = self._optional("config_sentence_transformers.json").get("prompts") or {}
        return prompts.get("query", ""), prompts.get("document") or prompts.get("passage", "")

    def require_encoder(self) -> None:
        if self._is_classifier:
            raise Unsupported(f"{self.name} is a cross-encoder, so it can rerank but not be a bank's encoder")
        for module in self.folder.glob("[0-9]_*"):
            if not module.name.endswith(_MODULES):
                raise Unsupported(f"{self.name} has the module {module.name}, which isn't supported")

    def require_reranker(self) -> None:
        if not self._is_classifier or len(self.config.get("id2label", ())) != 1:
            raise Unsupported(f"{self.name} can't rerank: that takes a cross-encoder with one score")

    @property
    def _is_classifier(self) -> bool:
        return any(kind.endswith("ForSequenceClassification") for kind in self.config.get("architectures") or ())

    def _optional(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).is_file() else {}
