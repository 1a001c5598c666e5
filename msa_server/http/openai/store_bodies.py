"""The requests of vector stores."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from msa_server.http.openai.bodies import Exact

Attributes = dict[str, str | bool | float]

_FILES_AT_ONCE = 2000


class Comparison(Exact):
    type: Literal["eq", "ne", "gt", "gte", "lt", "lte", "in", "nin"]
    key: str = Field(pattern=r"^[^$]")
    value: Any

    def ours(self) -> dict[str, Any]:
        return {self.key: {f"${self.type}": self.value}}


class Compound(Exact):
    type: Literal["and", "or"]
    filters: "list[Comparison | Compound]"

    def ours(self) -> dict[str, Any]:
        return {f"${self.type}": [filter.ours() for filter in self.filters]}


class Ranking(BaseModel):
    """The others tune OpenAI's own ranker."""

    score_threshold: float | None = Field(default=None, ge=0, le=1)


class Searching(BaseModel):
    filters: Comparison | Compound | None = None
    max_num_results: int = Field(default=10, ge=1, le=50)
    ranking_options: Ranking | None = None

    @property
    def filter(self) -> dict[str, Any] | None:
        return self.filters.ours() if self.filters else None

    @property
    def threshold(self) -> float:
        return (self.ranking_options and self.ranking_options.score_threshold) or 0.0


class SearchBody(Searching, Exact):
    query: str | list[str]
    rewrite_query: bool | None = None


class Chunking(BaseModel):
    """A bank splits its documents in its own way."""


class Expiry(Exact):
    anchor: Literal["last_active_at"] = "last_active_at"
    days: int = Field(ge=1, le=365)


class StoreChange(Exact):
    name: str | None = Field(default=None, max_length=1024)
    metadata: dict[str, str] | None = Field(default=None, max_length=16)
    expires_after: Expiry | None = None


class StoreBody(StoreChange):
    description: str | None = Field(default=None, max_length=4096)
    file_ids: list[str] = Field(default=[], max_length=_FILES_AT_ONCE)
    chunking_strategy: Chunking | None = None


class AttributesBody(Exact):
    attributes: Attributes | None = None


class FileBody(AttributesBody):
    file_id: str
    chunking_strategy: Chunking | None = None


class BatchBody(AttributesBody):
    file_ids: list[str] = Field(default=[], max_length=_FILES_AT_ONCE)
    files: list[FileBody] = Field(default=[], max_length=_FILES_AT_ONCE)
    chunking_strategy: Chunking | None = None

    def each(self) -> list[FileBody]:
        return [*(FileBody(file_id=id, attributes=self.attributes) for id in self.file_ids), *self.files]
