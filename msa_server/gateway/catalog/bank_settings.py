"""How a bank is encoded: the defaults for a checkpoint, and the checks on a user's choices."""

from dataclasses import dataclass, replace
from typing import Any, Self

from msa_core.checkpoint import Architecture
from msa_core.checkpoint.encoder_files import NONE
from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_server import limits

DEFAULT_ENCODERS = {
    "encoder": "ibm-granite/granite-embedding-107m-multilingual",
    "reranker": "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1",
    "english_reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


@dataclass(frozen=True)
class BankSettings:
    passage_tokens: int
    cosine: bool
    # A native bank's.
    router_layers: tuple[int, ...] = ()
    # An adapted bank's. Each is a model's name or NONE.
    encoder: str = ""
    reranker: str = ""
    english_reranker: str = ""

    @classmethod
    def defaults(cls, checkpoint: Architecture) -> Self:
        if native := checkpoint.native:
            return cls(min(2048, checkpoint.max_positions // 2), native.cosine, native.layers)
        return cls.adapted_defaults(checkpoint)

    @classmethod
    def adapted_defaults(cls, checkpoint: Architecture) -> Self:
        return cls(min(384, checkpoint.max_positions // 2), True, (), **DEFAULT_ENCODERS)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return replace(cls(**fields), router_layers=tuple(fields["router_layers"]))

    @property
    def adapted(self) -> bool:
        """That includes some banks of native checkpoints: 0.1.0 took those of the type qwen3 for ordinary ones."""
        return not self.router_layers

    @property
    def lacks_encoders(self) -> bool:
        """True for a bank that had a fitted router, until a gateway has given it its own default encoders."""
        return self.adapted and not self.encoder

    @property
    def stored_layers(self) -> tuple[int, ...]:
        """An adapted bank's keys count as those of layer 0."""
        return self.router_layers or (0,)

    @property
    def encoders(self) -> dict[str, str]:
        """By setting, the models that it uses."""
        names = {setting: getattr(self, setting) for setting in DEFAULT_ENCODERS}
        return {setting: name for setting, name in names.items() if name not in ("", NONE)}

    def chunk_tokens(self, checkpoint: Architecture) -> int:
        return checkpoint.ADAPTED_CHUNK_TOKENS if self.adapted else checkpoint.chunk_tokens

    def to_proto(self) -> api.BankSettings:
        return api.BankSettings(**{name: value for name, value in vars(self).items() if value != ""})

    def overridden_by(self, message: api.BankSettings, checkpoint: Architecture) -> Self:
        given: dict[str, Any] = {field.name: value for field, value in message.ListFields()}
        if tuple(sorted(set(given.pop("router_layers", self.router_layers)))) != self.router_layers:
            raise InvalidArgument(
                "router_layers can't be chosen: a native checkpoint has its own, and no other has any"
            )
        if given.get("reranker", self.reranker) != self.reranker:
            given.setdefault("english_reranker", NONE)
        for setting in given.keys() & DEFAULT_ENCODERS.keys():
            self._check_name(setting, given[setting], checkpoint)
        settings = replace(self, **given)
        if self.adapted and not settings.cosine:
            raise InvalidArgument("an adapted router always scores by cosine")
        if settings.reranker == NONE != settings.english_reranker:
            raise InvalidArgument("english_reranker needs a reranker for other languages; it may be the same model")
        if not 0 <= settings.passage_tokens <= checkpoint.max_positions // 2:
            raise InvalidArgument(f"passage_tokens must be between 0 and {checkpoint.max_positions // 2}")
        return settings

    def _check_name(self, setting: str, name: str, checkpoint: Architecture) -> None:
        if not self.adapted:
            raise InvalidArgument(f"{setting} is for adapted checkpoints, and {checkpoint.name} is native")
        limits.require_short(setting, name, limits.NAME_CHARACTERS)
        if not name.strip() or not name.isprintable():
            raise InvalidArgument(f"{setting} takes a model's name, a folder, or {NONE!r}")
