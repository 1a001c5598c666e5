"""The header of an adapted router's file, which is safetensors. Reading it needs no torch."""

import json
from dataclasses import dataclass
from typing import Any, Self

from msa_core.errors import Corrupt, Mismatch

FORMAT_VERSION = 1
FORMAT_KEY = "msa_router_format"


@dataclass(frozen=True)
class RouterHeader:
    layers: tuple[int, ...]
    # Of every layer's matrix: the hidden size, the heads and their width.
    shape: tuple[int, ...]
    # The fingerprint of the model's weights, and the size of the bank that it was fitted to. A file may lack both.
    weights: str
    bank_chunks: int | None

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            entries, _ = _split(data)
            metadata = entries.pop("__metadata__")
            if (version := int(metadata[FORMAT_KEY])) != FORMAT_VERSION:
                raise Mismatch(f"the router has format {version}; this release reads {FORMAT_VERSION}")
            layers = tuple(sorted(int(name.removeprefix("layer.")) for name in entries))
            [(hidden, heads, width)] = {tuple(map(int, entry["shape"])) for entry in entries.values()}
            chunks = int(metadata["bank_chunks"]) if "bank_chunks" in metadata else None
            return cls(layers, (hidden, heads, width), str(metadata.get("weights", "")), chunks)
        except (LookupError, ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            raise Corrupt("this isn't a router's file, or it is damaged") from None


def stamped(data: bytes, weights: str, bank_chunks: int) -> bytes:
    """The file, with what it was fitted to."""
    entries, body = _split(data)
    entries["__metadata__"] |= {"weights": weights, "bank_chunks": str(bank_chunks)}
    header = json.dumps(entries, sort_keys=True).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + body


def _split(data: bytes) -> tuple[dict[str, Any], memoryview]:
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), memoryview(data)[end:]
