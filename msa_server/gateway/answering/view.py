"""A bank as one request reads it: one version, with the request's routing settings."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.struct_pb2 import Struct

from msa_core.errors import InvalidArgument, NotFound, Unavailable, quoted
from msa_core.proto import api, node
from msa_core.routing import Hit, Reductions, selection_of
from msa_server import limits
from msa_server.gateway.banks.directory import BankDirectory
from msa_server.gateway.banks.filtering import Filters
from msa_server.gateway.banks.presence import Presence
from msa_server.gateway.banks.routers import Routers
from msa_server.gateway.catalog import log, reading
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.labels import allows
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.text.model import ServedModel
from msa_server.gateway.text.templates import Passage

_ADAPTED_TOP_K = 3
_ADAPTED_REDUCTIONS = Reductions(head="mean", query="mean", chunk="max")


@dataclass(frozen=True)
class View:
    model: ServedModel
    catalog: Database
    cluster: Cluster
    presence: Presence
    bank: Bank
    top_k: int
    top_k_is_callers: bool
    reductions: Reductions
    # By layer, if the request gave its selections.
    given: Mapping[int, Sequence[int]] | None
    # The request's filter, as a bit per passage.
    allowed: bytes | None
    notices: list[str]
    allow_partial: bool = False
    rerank: bool = True
    # None unless the request set it.
    min_relevance: float | None = None
    highlight: bool = True
    cache_salt: str = ""
    # Those that it has gone without so far.
    missing_shards: set[int] = field(default_factory=set)

    def pinned(self) -> AbstractContextManager[None]:
        """Keeps its version readable while the block runs."""
        return self.presence.reading(self.bank)

    @property
    def given_numbers(self) -> list[int]:
        """Of all layers, in the order given."""
        return list(dict.fromkeys(number for numbers in (self.given or {}).values() for number in numbers))

    @property
    def native(self) -> bool:
        return not self.bank.settings.adapted

    @property
    def routable(self) -> bool:
        """An adapted bank has no router before its first documents are in."""
        return bool(self.bank.visible_version or self.native)

    async def passages(self, numbers: Collection[int]) -> dict[int, Passage]:
        """Those that this request may see."""
        wanted = [number for number in numbers if allows(self.allowed, number)]
        return await self.catalog.read(reading.visible_passages, self.bank, wanted) if wanted else {}

    async def name_documents(self, *selections: api.Selection) -> None:
        hits = [hit for selection in selections for hit in selection.hits]
        passages = await self.passages({hit.number for hit in hits})
        for hit in hits:
            hit.id = passages[hit.number].document_id if hit.number in passages else ""

    async def prompt(self, token_ids: list[int], routing_indices: Sequence[int]) -> node.Prompt:
        """Stage 2's input."""
        prefix = self.model.templates.memory_prefix
        # A native checkpoint was trained with top-k empty positions after the prefix, whatever is
        # selected. To any other, a gap reads as missing words, and it answers worse.
        first = len(prefix) + (self.top_k if self.native else 0)
        memory = await self.memory(self.given)
        memory.routing_indices.extend(routing_indices)
        return node.Prompt(
            prefix_ids=prefix, token_ids=token_ids, first_position=first, memory=memory, salt=self.cache_salt
        )

    async def memory(self, given: Mapping[int, Sequence[int]] | None) -> node.Memory:
        bank = self.bank
        selected = max(map(len, given.values())) if given else self.top_k
        memory = node.Memory(
            bank=bank.to_proto(),
            version=bank.visible_version,
            layers=bank.settings.router_layers,
            top_k=self.top_k,
            reductions=self.reductions.to_proto(),
            given=[selection_of(layer, (Hit(n, 0) for n in numbers)) for layer, numbers in (given or {}).items()],
            max_chunks=min(selected, bank.next_number) * bank.max_chunks,
            allowed=self.allowed,
        )
        await self._locate(memory)
        return memory

    async def refresh(self, memory: node.Memory) -> None:
        """After a failure, in which a shard may have gone."""
        if self.allow_partial:
            await self.cluster.probe()
        await self._locate(memory)

    def partial_notices(self) -> list[str]:
        shards = ", ".join(map(str, sorted(self.missing_shards)))
        return (
            [f"this comes from part of the bank {quoted(self.bank.name)}: shard {shards} is unavailable"]
            if shards
            else []
        )

    async def _locate(self, memory: node.Memory) -> None:
        """Names each shard's replicas. A partial read leaves out the shards that have none, with their passages."""
        bank, gone = self.bank, set()
        del memory.shards[:]
        for shard in (shard for shard, share in bank.shards.items() if share.needed_at(bank.visible_version)):
            try:
                memory.shards.append(await self.cluster.replicas(shard))
            except Unavailable:
                if not self.allow_partial:
                    raise
                gone.add(shard)
        self.missing_shards.update(gone)
        if gone and (numbers := {hit.number for selection in memory.given for hit in selection.hits}):
            lost = await self.catalog.read(reading.on_shards, bank, numbers, gone)
            for selection in memory.given:
                kept = [hit for hit in selection.hits if hit.number not in lost]
                del selection.hits[:]
                selection.hits.extend(kept)


class Views:
    def __init__(
        self,
        catalog: Database,
        cluster: Cluster,
        directory: BankDirectory,
        presence: Presence,
        model: ServedModel,
        filters: Filters,
        routers: Routers,
    ) -> None:
        self._catalog = catalog
        self._cluster = cluster
        self._directory = directory
        self._presence = presence
        self._model = model
        self._filters = filters
        self._routers = routers

    async def open(self, name: str, routing: api.Routing, filter: Struct | None = None, cache_salt: str = "") -> View:
        """The bank at the version that is visible now. It checks the request's routing settings."""
        bank = await self._directory.bank(name)
        self._directory.require_served(bank)
        native = None if bank.settings.adapted else self._model.checkpoint.native
        top_k = native.top_k if native else _ADAPTED_TOP_K
        if routing.HasField("top_k"):
            top_k = limits.require_between("top_k", routing.top_k, 1, limits.TOP_K)
        reductions = native.reductions if native else _ADAPTED_REDUCTIONS
        rerank, min_relevance, highlight = _ranking(routing, bool(native))
        allowed = await self._filters.allowed(bank, filter or Struct())
        view = View(
            self._model,
            self._catalog,
            self._cluster,
            self._presence,
            bank=bank,
            top_k=top_k,
            top_k_is_callers=routing.HasField("top_k"),
            reductions=reductions.overridden_by(routing.reductions),
            given=_given(bank, routing.selections) if routing.HasField("selections") else None,
            allowed=allowed,
            notices=await self._notices(bank, allowed),
            allow_partial=routing.allow_partial,
            rerank=rerank,
            min_relevance=min_relevance,
            highlight=highlight,
            cache_salt=cache_salt,
        )
        if unknown := set(view.given_numbers) - (await view.passages(view.given_numbers)).keys():
            within = "" if allowed is None else " within the filter"
            raise NotFound(f"the bank {quoted(bank.name)} has no passage {min(unknown)}{within}")
        return view

    async def _notices(self, bank: Bank, allowed: bytes | None) -> list[str]:
        if bank.visible_version < bank.version and (pending := await self._catalog.read(log.pending, bank)):
            return [f"the bank {quoted(bank.name)} is still loading: {pending} passages can't be found yet"]
        if not bank.passages:
            return [f"the bank {quoted(bank.name)} is empty"]
        if allowed is not None and not allowed.strip(b"\0"):
            return ["no document matches the filter"]
        if bank.settings.adapted and self._model.checkpoint.native:
            return [f"the bank {quoted(bank.name)} has a fitted router; `msa reindex` gives it its checkpoint's own"]
        if await self._routers.outgrown(bank):
            return [f"the bank {quoted(bank.name)} has outgrown its router; `msa adapt` fits another while it serves"]
        return []


def citation_of(passage: Passage) -> api.Citation:
    return api.Citation(**_reference(passage))


def search_hit_of(passage: Passage, score: float) -> api.SearchHit:
    return api.SearchHit(score=score, **_reference(passage))


def _reference(passage: Passage) -> dict[str, Any]:
    span = api.Span(start=passage.start, end=passage.start + len(passage.text))
    place = {"id": passage.document_id, "number": passage.number, "span": span, "page": passage.page}
    return place | {"text": passage.text, "title": passage.title, "metadata": passage.metadata or None}


def _ranking(routing: api.Routing, native: bool) -> tuple[bool, float | None, bool]:
    rerank = routing.rerank if routing.HasField("rerank") else not native
    least = routing.min_relevance if routing.HasField("min_relevance") else None
    if least is not None and not 0 <= least <= 1:
        raise InvalidArgument(f"min_relevance must be between 0 and 1, not {least:g}")
    if native and (rerank or least):
        raise InvalidArgument("rerank and min_relevance are for adapted checkpoints; a native one chooses for itself")
    if least and not rerank:
        raise InvalidArgument("min_relevance needs reranking, which is what measures it")
    if routing.highlight and (not rerank or routing.HasField("selections")):
        raise InvalidArgument("highlight needs an adapted checkpoint's reranking, which is what finds the sentence")
    highlight = routing.highlight if routing.HasField("highlight") else rerank and not routing.HasField("selections")
    return rerank, least, highlight


def _given(bank: Bank, selections: api.Selections) -> dict[int, list[int]]:
    layers = bank.settings.router_layers
    if strangers := set(selections.layers) - set(layers):
        raise InvalidArgument(f"layer {min(strangers)} doesn't route; the router layers are {list(layers)}")
    given = {}
    for layer in layers:
        numbers = selections.layers[layer].numbers if layer in selections.layers else selections.numbers
        limits.require_between("the size of a selection", len(numbers), 0, limits.TOP_K)
        given[layer] = list(dict.fromkeys(numbers))
    return given
