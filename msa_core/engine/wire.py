"""Between protobuf and an engine: what prefill and decode nodes read and write alike."""

import os
import time
from collections.abc import Iterable

from msa_core.engine.engine import Engine
from msa_core.engine.request import Prefilled, Request
from msa_core.engine.sequence import Prompt, Status
from msa_core.errors import InvalidArgument
from msa_core.kv.block_keys import BlockKeys
from msa_core.kv.keys import Chain, selections_of
from msa_core.kv.parts import KVPart
from msa_core.kv.retention import Session
from msa_core.proto import api, node
from msa_core.sampling.logprobs import TokenScores
from msa_core.sampling.params import Stopping, require_alternatives

# A prefill node with so many steps' worth of prompts waiting could use another node to itself.
_BACKLOG_STEPS = 16


def read_request(
    message: node.Prompt, engine: Engine, urgency: node.Urgency, stopping: Stopping, appended: Iterable[int] = ()
) -> Request:
    """Checks it, so that it can't fail the batch that it joins. `appended` already follow the prompt."""
    checkpoint = engine.model.checkpoint
    prefix_tokens = len(message.prefix_ids)
    position_gap = message.first_position - prefix_tokens
    tokens = [*message.prefix_ids, *message.token_ids, *appended]
    checkpoint.require_tokens(message.token_ids)
    checkpoint.require_tokens(tokens)
    checkpoint.require_positions(len(tokens) + position_gap)
    if position_gap < 0:
        raise InvalidArgument(f"the first position {message.first_position} lies inside the prefix")
    memory = message.memory
    if memory.max_chunks < 0:
        raise InvalidArgument("max_chunks can't be negative")
    if not all(0 <= layer < checkpoint.depth for layer in memory.layers):
        raise InvalidArgument(f"memory layers must be between 0 and {checkpoint.depth - 1}")

    keys = BlockKeys(Chain.of(message), prefix_tokens, position_gap, min(memory.layers, default=0))
    if memory.given or not message.HasField("memory"):
        keys.select(selections_of(memory.given))
    prompt = Prompt(
        length=prefix_tokens + len(message.token_ids),
        prefix_tokens=prefix_tokens,
        position_gap=position_gap,
        adapter_id=engine.model.adapter_id(message.adapter),
        session=Session.from_proto(message.session),
    )
    return Request(
        prompt=prompt,
        tokens=tokens,
        # The last token is sampled but never fed, so it needs no position.
        max_length=checkpoint.max_positions - position_gap + 1,
        stopping=stopping,
        keys=keys,
        memory_slots=memory.max_chunks if memory.layers else 0,
        halts=(keys.lower_layers,) if memory.layers else (),
        rank=engine.policy.rank(urgency),
        priority=urgency.priority,
        caller=urgency.caller,
    )


def score_prompt(request: Request, message: node.Start | node.PrefillRequest) -> None:
    """Has the engine score the request's prompt, if the message asks for that."""
    if message.HasField("prompt_logprobs"):
        request.prompt_logprobs = require_alternatives("prompt_logprobs", message.prompt_logprobs)
        request.prompt_hidden_states = message.prompt_hidden_states
        request.skips_cached = False


def part_message(part: KVPart) -> node.KVPart:
    return node.KVPart(**part._asdict())


def read_part(message: node.KVPart) -> KVPart:
    if not 0 <= message.stripe < message.stripes:
        raise InvalidArgument(f"there is no stripe {message.stripe} of {message.stripes}")
    return KVPart(*(getattr(message, name) for name in KVPart._fields))


def prefilled_message(prefilled: Prefilled) -> node.Prefilled:
    return node.Prefilled(
        cached_slots=prefilled.cached_slots,
        queue_seconds=prefilled.queue_seconds,
        room=prefilled.room,
        prompt=map(scored_token, prefilled.prompt_scores),
    )


def scored_token(scores: TokenScores) -> api.ScoredToken:
    """Without any text."""
    return api.ScoredToken(
        id=scores.id,
        logprob=scores.logprob,
        top=[api.Alternative(id=id, logprob=logprob) for id, logprob in scores.top],
        logits=scores.logits,
        hidden_state=scores.hidden_state,
    )


async def info_message(engine: Engine, role: str, requests: Iterable[Request]) -> node.InfoResponse:
    """Of a node whose own `requests` these are. It reads the engine as it runs, so that it answers if that hangs."""
    await engine.catch_up()
    pool = engine.core.scheduler.pool
    block_bytes = engine.layout.token_bytes * pool.block_size
    live = [request for request in requests if request.status is not Status.REMOVED]
    waiting = sum(request.status in (Status.WAITING, Status.SWAPPED) for request in live)
    stats = api.EngineStats(
        cache_bytes=pool.cached * block_bytes,
        cache_capacity_bytes=pool.total * block_bytes,
        cache_evictions=pool.evictions,
        sessions=pool.retention.sessions,
        saturation=_saturation(engine, role, live),
        **vars(engine.core.counters),
    )
    status = api.NodeStatus(
        role=role,
        pid=os.getpid(),
        problem=engine.worker.problem,
        device=str(engine.model.decoder.device),
        kv_blocks_in_use=pool.in_use,
        kv_blocks_total=pool.total,
        requests_running=len(live) - waiting,
        requests_waiting=waiting,
        load_tokens=sum(map(_tokens_to_compute if role == "prefill" else _slots_needed, live)),
        kv_tokens_total=pool.total * pool.block_size,
        stats=stats,
        arithmetic=_arithmetic(engine),
        model=engine.model.checkpoint.name,
    )
    return node.InfoResponse(
        status=status,
        fingerprint=engine.model.fingerprint.to_proto(),
        block_size=engine.model.attention.block_size,
        adapters=engine.model.adapters,
    )


def _saturation(engine: Engine, role: str, live: list[Request]) -> float:
    """The fullest of whatever it can run out of: KV, places in its batch, or time."""
    core, now = engine.core, time.perf_counter()
    pool = core.scheduler.pool
    if role == "prefill":
        return (
            engine.worker.busy_share + sum(map(_tokens_to_compute, live)) / _BACKLOG_STEPS / core.scheduler.step_tokens
        )
    kv = sum(map(_slots_needed, live)) / (pool.total * pool.block_size)
    return max(kv, len(live) / core.scheduler.kv.config.max_sequences, core.pressure.slowdown(now))


def _tokens_to_compute(request: Request) -> int:
    """Between two stages of the layers, all have yet to go through the next."""
    return len(request.tokens) if request.halts_ahead else max(0, request.uncomputed)


def _slots_needed(request: Request) -> int:
    return len(request.tokens) + request.memory_slots


def _arithmetic(engine: Engine) -> str:
    """What may change the engine's tokens, though its fingerprint is the same."""
    model = engine.model
    dtype = model.fingerprint.dtype
    weights = f"int{model.weight_bits}" if model.weight_bits else dtype
    kv = "int8" if engine.layout.int8 else dtype
    return f"{weights} weights, {kv} KV, {model.attention.name} attention kernels on {model.decoder.device.type}"
