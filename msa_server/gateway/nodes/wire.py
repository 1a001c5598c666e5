"""Between the gateway's values and the node protocol."""

import zlib
from collections.abc import Iterable

from msa_core.proto import api, node
from msa_core.routing import Hit, selection_of, selections_of
from msa_core.runtime.fairness import CALLER
from msa_server.gateway.nodes.requests import Decoding, Memory, Prompt, Urgency
from msa_server.gateway.nodes.results import Beam, Handoff, Prefilled, TokenBatch


async def prompt_message(prompt: Prompt) -> node.Prompt:
    """Raises if a shard that it needs has no replica up."""
    message = node.Prompt(
        prefix_ids=prompt.prefix_ids,
        token_ids=prompt.token_ids,
        first_position=prompt.first_position,
        scope=prompt.scope,
        adapter=prompt.adapter,
        salt=prompt.salt,
        images=[node.Image(data=data, first_token=first) for first, data in prompt.images.items()],
    )
    if prompt.session:
        message.session.CopyFrom(api.Session(id=prompt.session.name, ttl_seconds=prompt.session.ttl_seconds))
    if prompt.memory:
        message.memory.CopyFrom(memory_message(prompt.memory))
        await prompt.memory.shards.locate(message.memory)
    return message


def memory_message(memory: Memory) -> node.Memory:
    bank = memory.bank
    given = memory.given or {}
    most_passages = max(map(len, given.values()), default=memory.top_k)
    max_chunks = min(most_passages, bank.next_number) * bank.max_chunks
    if bank.visible_version == bank.version:  # Only then is it the visible passages that `chunks` counts.
        max_chunks = min(max_chunks, bank.chunks)
    return node.Memory(
        bank=bank.to_proto(),
        version=bank.visible_version,
        layers=memory.layers,
        top_k=memory.top_k,
        reductions=memory.reductions.to_proto(),
        routing_indices=memory.routing_indices,
        given=[selection_of(layer, (Hit(number, 0) for number in numbers)) for layer, numbers in given.items()],
        max_chunks=max_chunks,
        allowed=memory.allowed,
    )


def urgency_message(urgency: Urgency) -> node.Urgency:
    return node.Urgency(
        priority=urgency.priority, age_seconds=urgency.age_seconds, begun=urgency.has_first_token, caller=caller()
    )


def caller() -> int:
    """That of the current call, as nodes know it."""
    return zlib.crc32(CALLER.get().encode())


def start_message(prompt: node.Prompt, decoding: Decoding) -> node.Start:
    start = node.Start(
        prompt=prompt,
        sampling=decoding.sampling.to_proto(),
        stopping=decoding.stopping.to_proto(),
        urgency=urgency_message(decoding.urgency),
        report=node.Report(**vars(decoding.report)),
        prompt_logprobs=decoding.prompt_logprobs,
        prompt_hidden_states=decoding.prompt_hidden_states,
        prediction=decoding.speculation.prediction,
        no_speculation=decoding.speculation.is_off,
    )
    if rules := decoding.rules:
        start.rules.answer_start = rules.answer_start
        start.rules.penalties.CopyFrom(rules.penalties.to_proto())
        start.rules.min_tokens = rules.min_tokens
        start.rules.grammar = rules.grammar
    if decoding.beams:
        start.beams.CopyFrom(node.BeamSearch(**vars(decoding.beams)))
    return start


def read_prefilled(message: node.Prefilled) -> Prefilled:
    return Prefilled(
        selections=selections_of(message.round),
        cached_slots=message.cached_slots,
        routing_seconds=message.routing_seconds,
        queue_seconds=message.queue_seconds,
        prompt_scores=message.prompt,
        room=message.room,
        handoff=Handoff(message.handoff.bytes, message.handoff.seconds, message.handoff.overlapped_seconds),
    )


def read_tokens(tokens: Iterable[int | node.Token]) -> TokenBatch:
    """An int is the id of a token that has no scores and isn't the last."""
    batch = TokenBatch()
    for token in tokens:
        if isinstance(token, int):
            batch.ids.append(token)
            continue
        batch.ids.append(token.id)
        batch.is_last = bool(token.finish_reason)
        if token.HasField("scores"):
            token.scores.id = token.id
            batch.scores.append(token.scores)
    return batch


def read_beams(message: node.Beams) -> list[Beam]:
    return [Beam(beam.score, read_tokens(beam.tokens)) for beam in message.finished]
