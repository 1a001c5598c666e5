"""Encodes a stretch of a bank's log and sends each shard its part."""

import torch

from msa_core.errors import InvalidArgument, describe
from msa_core.model.loader import Model
from msa_core.proto import node
from msa_core.rpc.frames import pack
from msa_core.rpc.peers import Peers
from msa_core.tasks import all_of, stream_of
from msa_core.worker import Worker
from prefill_node.encoder import Encoded, batch_tokens, encode, packs
from prefill_node.router import Router


async def ingest(
    request: node.EncodeRequest, model: Model, router: Router, peers: Peers, worker: Worker
) -> dict[int, str]:
    """Returns the passages that couldn't be encoded, with the reasons. The shards go on without them."""
    passages = [passage for changes in request.changes for passage in changes.passages]
    results: dict[int, Encoded | str] = {}
    for span in packs([passage.token_ids for passage in passages], batch_tokens(model)):
        results |= await worker.run_in_background(_try_encode, model, router, passages[span], request.bank.cosine)

    encoded = {number: result for number, result in results.items() if isinstance(result, Encoded)}
    appends = await worker.run(lambda: [_append(request, changes, router, encoded) for changes in request.changes])
    await all_of(
        peers.memory(address).append(stream_of(messages))
        for changes, messages in zip(request.changes, appends, strict=True)
        for address in changes.shard.addresses
    )
    return {number: result for number, result in results.items() if isinstance(result, str)}


def _try_encode(model: Model, router: Router, passages: list[node.Passage], cosine: bool) -> dict[int, Encoded | str]:
    """If the pack fails, tries its passages one by one, so that only the culprit is lost."""
    try:
        for passage in passages:
            model.checkpoint.require_tokens(passage.token_ids)
        encoded = encode(model, router, [passage.token_ids for passage in passages], cosine)
        if not all(tensor.isfinite().all() for tensors in encoded for tensor in tensors):
            raise InvalidArgument("its states overflow this precision")
        return {passage.number: result for passage, result in zip(passages, encoded, strict=True)}
    except (InvalidArgument, MemoryError, torch.OutOfMemoryError) as error:
        if len(passages) == 1:
            return {passages[0].number: describe(error)}
    return {n: result for passage in passages for n, result in _try_encode(model, router, [passage], cosine).items()}


def _append(
    request: node.EncodeRequest, changes: node.ShardChanges, router: Router, encoded: dict[int, Encoded]
) -> list[node.AppendRequest]:
    kept = [(passage, encoded[passage.number]) for passage in changes.passages if passage.number in encoded]
    head = node.AppendRequest(
        bank=request.bank,
        after=request.after,
        through=request.through,
        layers=router.layers,
        additions=[node.Addition(number=p.number, version=p.version, chunks=e.keys.shape[1]) for p, e in kept],
        removals=changes.removals,
    )
    tensors = [torch.cat(parts, 1) for parts in zip(*(result for _, result in kept), strict=True)]
    return pack(head, tensors if request.bank.pooled_kv else tensors[:1])
