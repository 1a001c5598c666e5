"""A prompt as the prefill node sees it, checked so that it can't fail the batch it joins."""

from dataclasses import dataclass

from msa_core.errors import InvalidArgument
from msa_core.kv.keys import PAGE_TOKENS, Chain, digest, selections_digest
from msa_core.kv.retention import Session
from msa_core.models.loader import Model
from msa_core.proto import node
from msa_core.routing import Hit, Reductions, hits_of


@dataclass(frozen=True)
class Memory:
    bank: node.Bank
    shards: list[node.Shard]
    version: int
    # The layers that attend to pooled K/V.
    layers: tuple[int, ...]
    top_k: int
    reductions: Reductions
    routing_indices: list[int]
    # If any, nothing is routed.
    given: dict[int, list[Hit]]
    # The request's filter, as a bit per passage.
    allowed: bytes | None
    # Only so many of the router's first layers route.
    routing_layers: int | None


@dataclass(frozen=True)
class Prompt:
    prefix_ids: tuple[int, ...]
    token_ids: list[int]
    first_position: int
    memory: Memory | None
    chain: Chain
    session: Session | None
    # Its digest, or nothing.
    adapter: str

    def page_keys(self, layers: range) -> list[bytes]:
        """The names of its whole pages at these layers. Any of them that attend to memory must have it given."""
        given = self.memory.given if self.memory else {}
        selections = {layer: [hit.number for hit in hits] for layer, hits in given.items() if layer < layers.stop}
        where, selected = repr(layers).encode(), selections_digest(selections, len(self.prefix_ids))
        return [
            digest(self.chain.name(end), where, selected if end > len(self.prefix_ids) else b"")
            for end in range(PAGE_TOKENS, len(self.chain) + 1, PAGE_TOKENS)
        ]


def read_prompt(message: node.Prompt, model: Model) -> Prompt:
    model.checkpoint.require_tokens(message.token_ids)
    if message.prefix_ids:
        model.checkpoint.require_tokens(message.prefix_ids)
    if message.first_position < len(message.prefix_ids):
        raise InvalidArgument(f"the first position {message.first_position} lies inside the prefix")
    model.checkpoint.require_positions(message.first_position + len(message.token_ids))
    memory = _read_memory(message.memory, len(message.token_ids), model) if message.HasField("memory") else None
    caching = (Chain.of(message), Session.from_proto(message.session), model.require_adapter(message.adapter))
    return Prompt(tuple(message.prefix_ids), list(message.token_ids), message.first_position, memory, *caching)


def _read_memory(message: node.Memory, length: int, model: Model) -> Memory:
    given = {selection.layer: hits_of(selection) for selection in message.given}
    if not all(0 <= layer < model.checkpoint.depth for layer in message.layers):
        raise InvalidArgument(f"memory layers must be between 0 and {model.checkpoint.depth - 1}")
    if given and set(given) != set(message.layers):
        raise InvalidArgument("given selections must cover exactly the memory layers")
    if not given:
        if not message.routing_indices or not all(0 <= index < length for index in message.routing_indices):
            raise InvalidArgument(f"routing needs at least one token, at indices below {length}")
        if message.top_k < 1:
            raise InvalidArgument(f"top_k must be 1 or more, not {message.top_k}")
    return Memory(
        message.bank,
        list(message.shards),
        message.version,
        tuple(message.layers),
        message.top_k,
        Reductions().overridden_by(message.reductions),
        list(message.routing_indices),
        given,
        message.allowed if message.HasField("allowed") else None,
        message.routing_layers or None,
    )
