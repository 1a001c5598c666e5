"""A bank as one request reads it: one version, through the request's filter and routing settings."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from msa_core.errors import NotFound, quoted
from msa_server.gateway.answering.routing import AskedRouting, Routing
from msa_server.gateway.banks.filtering import Filters
from msa_server.gateway.banks.presence import Presence
from msa_server.gateway.catalog import log, reading
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.labels import allows
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.requests import Memory, Prompt
from msa_server.gateway.nodes.shards import ShardLocator
from msa_server.gateway.text.model import ServedModel
from msa_server.gateway.text.templates import Passage


@dataclass(frozen=True)
class Scope:
    """What a request wants to read."""

    bank: str = ""
    routing: AskedRouting = field(default_factory=AskedRouting)
    filter: dict[str, Any] = field(default_factory=dict)
    cache_salt: str = ""
    # Whose memories it may recall.
    user: str = ""


@dataclass(frozen=True)
class View:
    model: ServedModel
    catalog: Database
    presence: Presence
    shards: ShardLocator
    bank: Bank
    scope: Scope
    routing: Routing
    # By layer, if the request gave its selections.
    given: Mapping[int, Sequence[int]] | None
    # The request's filter, as a bit per passage.
    allowed: bytes | None
    notices: list[str]

    def pinned(self) -> AbstractContextManager[None]:
        """Keeps the view's version readable while the block runs."""
        return self.presence.reading(self.bank)

    @property
    def given_numbers(self) -> list[int]:
        """The given selections of all layers together, in the order given."""
        return list(dict.fromkeys(number for numbers in (self.given or {}).values() for number in numbers))

    async def passages(self, numbers: Collection[int]) -> dict[int, Passage]:
        """Those that this request may see."""
        wanted = [number for number in numbers if allows(self.allowed, number)]
        return await self.catalog.read(reading.visible_passages, self.bank, wanted) if wanted else {}

    def memory(self) -> Memory:
        return Memory(
            bank=self.bank,
            shards=self.shards,
            layers=self.bank.settings.router_layers,
            top_k=self.routing.top_k,
            reductions=self.routing.reductions,
            given=self.given,
            allowed=self.allowed,
        )

    def prompt(self, token_ids: list[int], routing_indices: Sequence[int]) -> Prompt:
        """A prompt whose tokens at `routing_indices` select the passages that it attends to."""
        prefix = self.model.templates.memory_prefix
        return Prompt(
            token_ids,
            prefix_ids=prefix,
            first_position=len(prefix) + self.routing.position_gap,
            memory=replace(self.memory(), routing_indices=routing_indices),
            salt=self.scope.cache_salt,
        )

    def partial_notices(self) -> list[str]:
        if not self.shards.missing:
            return []
        shards = ", ".join(map(str, sorted(self.shards.missing)))
        return [f"this comes from part of the bank {quoted(self.bank.name)}: shard {shards} is unavailable"]


class Views:
    def __init__(
        self,
        catalog: Database,
        cluster: Cluster,
        presence: Presence,
        model: ServedModel,
        filters: Filters,
    ) -> None:
        self._catalog = catalog
        self._cluster = cluster
        self._presence = presence
        self._model = model
        self._filters = filters

    async def open(self, bank: Bank, scope: Scope, routing: Routing) -> View:
        """Raises if the request gave a passage that it can't see."""
        selections = scope.routing.selections
        allowed = await self._filters.recallable(bank, scope.filter, scope.user)
        view = View(
            model=self._model,
            catalog=self._catalog,
            presence=self._presence,
            shards=ShardLocator(self._cluster, self._catalog, bank, scope.routing.allow_partial),
            bank=bank,
            scope=scope,
            routing=routing,
            given=selections.at(bank.settings.stored_layers) if selections else None,
            allowed=allowed,
            notices=await self._notices(bank, scope, allowed),
        )
        visible = await view.passages(view.given_numbers)
        if unknown := set(view.given_numbers) - visible.keys():
            within = "" if allowed is None else " within the filter"
            raise NotFound(f"the bank {quoted(bank.name)} has no passage {min(unknown)}{within}")
        return view

    async def _notices(self, bank: Bank, scope: Scope, allowed: bytes | None) -> list[str]:
        name = quoted(bank.name)
        if bank.visible_version < bank.version and (pending := await self._catalog.read(log.pending, bank)):
            return [f"the bank {name} is still loading: {pending} passages can't be found yet"]
        if not bank.passages and not scope.user:
            return [f"the bank {name} is empty"]
        if scope.filter and allowed is not None and not allowed.strip(b"\0"):
            return ["no document matches the filter"]
        if bank.settings.adapted and self._model.checkpoint.native:
            return [f"the bank {name} is adapted; `msa reindex` gives it its checkpoint's own router"]
        return []
