"""Between protobuf and a prefill node."""

import secrets

from msa_core.distributed.group import Group
from msa_core.engine.wire import part_message, read_part
from msa_core.errors import InvalidArgument
from msa_core.handoff.exporter import Destination
from msa_core.proto import node
from msa_core.routing import Reductions, hits_of
from prefill_node.routing.memory import Memory


def read_prompts_memory(prompt: node.Prompt) -> Memory:
    memory = read_memory(prompt.memory)
    length = len(prompt.token_ids)
    can_route = memory.routing_indices and all(0 <= index < length for index in memory.routing_indices)
    if not memory.given and not can_route:
        raise InvalidArgument(f"routing needs at least one token, at indices below {length}")
    return memory


def read_memory(message: node.Memory) -> Memory:
    given = {selection.layer: hits_of(selection) for selection in message.given}
    if given and set(given) != set(message.layers):
        raise InvalidArgument("given selections must cover exactly the memory layers")
    if not given and message.top_k < 1:
        raise InvalidArgument(f"top_k must be 1 or more, not {message.top_k}")
    return Memory(
        bank=message.bank,
        shards=list(message.shards),
        version=message.version,
        layers=tuple(sorted(set(message.layers))),
        top_k=message.top_k,
        reductions=Reductions().overridden_by(message.reductions),
        routing_indices=list(message.routing_indices),
        given=given,
        allowed=message.allowed if message.HasField("allowed") else None,
    )


def read_destination(message: node.PrefillRequest) -> Destination:
    if not message.parts:
        raise InvalidArgument("a prefill needs the parts that the decode node's ranks hold")
    return Destination(secrets.token_hex(16), list(map(read_part, message.parts)), message.int8)


def read_held_tokens(message: node.Reservation, layers: int, length: int) -> list[int]:
    """`length` is the prompt's."""
    held = list(message.held_tokens) or [0] * layers
    if len(held) != layers or not all(0 <= count < length for count in held):
        raise InvalidArgument(f"held_tokens needs a count below {length} for each layer")
    return held


def turn_message(destination: Destination, group: Group) -> node.Turn:
    turn = node.Turn(ticket=destination.handoff)
    for rank, part in group.mesh.sources().items():
        turn.sources.add(address=group.addresses[rank], part=part_message(part))
    return turn
