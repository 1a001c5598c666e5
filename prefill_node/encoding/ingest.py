"""Encodes a stretch of a bank's log and sends each shard its part."""

import asyncio
from collections.abc import Callable, Sequence

from msa_core.errors import InvalidArgument, Unavailable, describe
from msa_core.models.loader import Model
from msa_core.proto import node
from msa_core.rpc.peers import Peers
from msa_core.runtime.device import is_out_of_memory
from msa_core.runtime.tasks import all_of, any_of, stream_of
from msa_core.runtime.worker import Worker
from msa_core.transport.tensors import pack
from prefill_node.encoding.encoder import Encoded, batch_tokens, encode, packs
from prefill_node.routing.router import Router

Passages = list[tuple[int, list[int]]]


async def encode_natively(
    request: node.EncodeRequest, model: Model, router: Router, worker: Worker
) -> dict[int, Encoded | str]:
    """Each passage's keys and pooled K/V, or why it has none."""
    passages = sorted((number, list(content.token_ids)) for number, content in request.passages.items())
    results: dict[int, Encoded | str] = {}

    def run(sequences: list[list[int]]) -> list[Encoded]:
        return encode(model, router, sequences, request.bank.cosine, worker.pause)

    for span in packs([token_ids for _, token_ids in passages], batch_tokens(model)):
        results |= await worker.run_in_background(_try_encode, model, run, passages[span])
    return results


async def deliver(
    request: node.EncodeRequest, layers: Sequence[int], encoded: dict[int, Encoded], peers: Peers
) -> None:
    """The shards go on without the passages that weren't encoded."""

    async def to_shard(delivery: node.Delivery) -> None:
        messages = await asyncio.to_thread(_append, request.bank, delivery.stretch, layers, encoded)
        # A replica that fails catches up from one that didn't.
        await any_of(peers.memory(address).append(stream_of(messages)) for address in delivery.shard.addresses)

    await all_of(map(to_shard, request.deliveries))


def _try_encode(
    model: Model, run: Callable[[list[list[int]]], list[Encoded]], passages: Passages
) -> dict[int, Encoded | str]:
    """If the pack fails, tries its passages one by one, so that only the culprit is lost.

    A lack of memory is no fault of a passage. The call fails, and the gateway sends the stretch again later.
    """
    try:
        for _, token_ids in passages:
            model.checkpoint.require_tokens(token_ids)
        encoded = run([token_ids for _, token_ids in passages])
        return {number: result for (number, _), result in zip(passages, encoded, strict=True)}
    except InvalidArgument as error:
        if len(passages) == 1:
            return {passages[0][0]: describe(error)}
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        if len(passages) == 1:
            tokens = len(passages[0][1])
            raise Unavailable(f"a prefill node has too little free memory to encode {tokens} tokens") from None
    return {n: result for passage in passages for n, result in _try_encode(model, run, [passage]).items()}


def _append(
    bank: node.Bank, stretch: node.Stretch, layers: Sequence[int], encoded: dict[int, Encoded]
) -> list[node.AppendRequest]:
    head = node.AppendRequest(bank=bank, stretch=stretch, layers=layers)
    del head.stretch.additions[:]
    head.stretch.additions.extend(addition for addition in stretch.additions if addition.number in encoded)
    return pack(head, (t for added in head.stretch.additions for t in encoded[added.number]))
