"""What must be equal for two nodes, or a node and a bank, to share KV."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.digests import digest_of, digest_of_text
from msa_core.errors import Mismatch
from msa_core.proto import node

# Keys of config.json that a save rewrites without changing what the model computes.
_INCIDENTAL = ("transformers_version", "_name_or_path", "use_cache")
_COMPARED = ("weights", "config", "tokenizer", "dtype")


@dataclass(frozen=True)
class Fingerprint:
    model: str
    weights: str
    config: str
    tokenizer: str
    dtype: str
    # An adapted bank's: by name, the pin of its encoder and of each reranker.
    encoders: Mapping[str, str] = field(default_factory=dict, hash=False)

    @classmethod
    def of(cls, checkpoint: Checkpoint, dtype: str = "") -> Self:
        """An empty `dtype` matches any: the gateway does no arithmetic and learns it from the nodes."""
        if checkpoint.source:  # Another release of transformers may unpack it to other bytes.
            digest = digest_of([checkpoint.source])
            return cls(checkpoint.name, digest, digest, digest, dtype)
        config = {key: value for key, value in checkpoint.config.items() if key not in _INCIDENTAL}
        return cls(
            checkpoint.name,
            digest_of(checkpoint.weight_files),
            digest_of_text([json.dumps(config, sort_keys=True)]),
            digest_of([checkpoint.folder / "tokenizer.json"]),
            dtype,
        )

    @classmethod
    def from_proto(cls, message: node.Fingerprint) -> Self:
        encoders = dict(message.encoders)
        return cls(message.model, message.weights, message.config, message.tokenizer, message.dtype, encoders)

    @property
    def digest(self) -> str:
        """Of the checkpoint's files, wherever they lie."""
        return digest_of_text([self.weights, self.config, self.tokenizer])

    def to_proto(self) -> node.Fingerprint:
        return node.Fingerprint(**vars(self))

    def differences(self, other: "Fingerprint") -> list[str]:
        pairs = {part: (getattr(other, part), getattr(self, part)) for part in _COMPARED}
        pairs |= {name: (other.encoders.get(name), pin) for name, pin in self.encoders.items()}
        return [f"{part} {a} against {b}" for part, (a, b) in pairs.items() if a and b and a != b]

    def require(self, other: "Fingerprint", ours: str, theirs: str) -> None:
        """Raises, naming each difference, unless `other` matches. `ours` and `theirs` name the parties."""
        if differences := self.differences(other):
            raise Mismatch(f"{theirs} ({other.model}) doesn't match {ours} ({self.model}): {', '.join(differences)}")


def require_block_size(size: int, other: int, ours: str, theirs: str) -> None:
    if size != other:
        raise Mismatch(f"{theirs} doesn't match {ours}: block size {other} against {size}")
