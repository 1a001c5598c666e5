"""A request's sampling and stopping settings."""

import hashlib
import math
import secrets
import struct
from dataclasses import dataclass
from typing import Self

from msa_core.errors import InvalidArgument
from msa_core.proto import api, node


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InvalidArgument(f"temperature must be 0 or more, not {self.temperature:g}")
        if not 0 < self.top_p <= 1:
            raise InvalidArgument(f"top_p must be above 0 and at most 1, not {self.top_p:g}")
        if self.top_k < 0:
            raise InvalidArgument(f"top_k must be 0 or more, not {self.top_k}")

    @classmethod
    def from_proto(cls, message: api.Sampling) -> Self:
        return cls(
            message.temperature,
            message.top_p if message.HasField("top_p") else 1.0,
            message.top_k,
            message.seed if message.HasField("seed") else secrets.randbits(64),
        )

    def to_proto(self) -> api.Sampling:
        return api.Sampling(**vars(self))

    def draw(self, position: int) -> float:
        """The uniform number in [0, 1) that picks the token at `position`.

        It depends on the seed and the position alone, so a sampler has no state to hand over
        between nodes or to rewind.
        """
        digest = hashlib.blake2b(struct.pack("<QQ", self.seed, position), digest_size=8).digest()
        return (int.from_bytes(digest, "little") >> 11) / 2**53


@dataclass(frozen=True)
class Stopping:
    max_tokens: int
    stop_token_ids: frozenset[int] = frozenset()

    def __post_init__(self) -> None:
        if self.max_tokens < 1:
            raise InvalidArgument(f"max_tokens must be 1 or more, not {self.max_tokens}")

    @classmethod
    def from_proto(cls, message: node.Stopping) -> Self:
        return cls(message.max_tokens, frozenset(message.stop_token_ids))

    def to_proto(self) -> node.Stopping:
        return node.Stopping(max_tokens=self.max_tokens, stop_token_ids=sorted(self.stop_token_ids))
