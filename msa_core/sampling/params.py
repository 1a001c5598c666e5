"""A request's sampling and stopping settings."""

import hashlib
import math
import secrets
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from msa_core.errors import InvalidArgument
from msa_core.proto import api, node

_MOST_ALTERNATIVES = 20


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InvalidArgument(f"temperature must be 0 or more, not {self.temperature:g}")
        if not 0 < self.top_p <= 1:
            raise InvalidArgument(f"top_p must be above 0 and at most 1, not {self.top_p:g}")
        if self.top_k < 0:
            raise InvalidArgument(f"top_k must be 0 or more, not {self.top_k}")
        if not 0 <= self.min_p <= 1:
            raise InvalidArgument(f"min_p must be between 0 and 1, not {self.min_p:g}")

    @classmethod
    def from_proto(cls, message: api.Sampling) -> Self:
        return cls(
            message.temperature,
            message.top_p if message.HasField("top_p") else 1.0,
            message.top_k,
            message.seed if message.HasField("seed") else secrets.randbits(64),
            message.min_p,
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
class Penalties:
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 < self.repetition < math.inf:
            raise InvalidArgument(f"repetition_penalty must be above 0, not {self.repetition:g}")
        bounded = [("presence_penalty", self.presence, 2), ("frequency_penalty", self.frequency, 2)]
        for name, value, bound in [*bounded, *(("a logit_bias", value, 100) for value in self.bias.values())]:
            if not -bound <= value <= bound:
                raise InvalidArgument(f"{name} must be between {-bound} and {bound}, not {value:g}")

    def __bool__(self) -> bool:
        return self != Penalties()

    @classmethod
    def from_proto(cls, message: api.Sampling, vocabulary: int) -> Self:
        if not all(0 <= token < vocabulary for token in message.logit_bias):
            raise InvalidArgument(f"the token ids of logit_bias must be between 0 and {vocabulary - 1}")
        repetition = message.repetition_penalty if message.HasField("repetition_penalty") else 1.0
        return cls(repetition, message.presence_penalty, message.frequency_penalty, dict(message.logit_bias))

    def to_proto(self) -> api.Sampling:
        return api.Sampling(
            repetition_penalty=self.repetition,
            presence_penalty=self.presence,
            frequency_penalty=self.frequency,
            logit_bias=self.bias,
        )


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


def require_alternatives(name: str, count: int) -> int:
    if not 0 <= count <= _MOST_ALTERNATIVES:
        raise InvalidArgument(f"{name} must be between 0 and {_MOST_ALTERNATIVES}, not {count}")
    return count
