"""The node protocol's messages as the values that a memory node works with."""

from collections.abc import Sequence

import torch
from torch import Tensor

from memory_node.search.changes import Addition, Removal
from memory_node.search.query import Query
from memory_node.search.terms import TermQuery
from memory_node.storage.segment import Segment, Stamp, join_chunks, join_terms
from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import InvalidArgument
from msa_core.proto import node
from msa_core.routing import Reductions


def queries_of(request: node.ScoreRequest, tensors: Sequence[Tensor]) -> list[Query]:
    count = len(request.queries)
    named = {query.filter for query in request.queries if query.HasField("filter")}
    bitmaps = tensors[count:]
    if len(tensors) < count or named != set(range(len(bitmaps))) or any(bits.dtype != torch.int8 for bits in bitmaps):
        raise InvalidArgument(f"{count} queries with {len(named)} filters came with {len(tensors)} tensors")
    filters = [bits.numpy().tobytes() for bits in bitmaps]
    return [_query_of(query, vectors, filters) for query, vectors in zip(request.queries, tensors, strict=False)]


def _query_of(message: node.Query, vectors: Tensor, filters: list[bytes]) -> Query:
    allowed = filters[message.filter] if message.HasField("filter") else None
    return Query(vectors, message.version, message.top_k, Reductions().overridden_by(message.reductions), allowed)


def term_query_of(request: node.CountRequest) -> TermQuery:
    allowed = request.allowed if request.HasField("allowed") else None
    return TermQuery(list(request.terms.hashes), request.version, allowed)


def segment_of(bank: node.Bank, stretch: node.Stretch, layers: Sequence[int], tensors: list[Tensor]) -> Segment:
    ranks = [4, 1 if bank.adapted else 5]
    if [tensor.dim() for tensor in tensors] != ranks * len(stretch.additions):
        raise InvalidArgument(f"the {len(tensors)} tensors of an append don't fit {len(stretch.additions)} passages")
    keys = tensors[::2]
    kv, terms = ([], tensors[1::2]) if bank.adapted else (tensors[1::2], [])
    if any(own.dtype != torch.int64 for own in terms):
        raise InvalidArgument("a passage's terms must be int64")
    return Segment(
        stretch.after,
        stretch.through,
        Fingerprint.from_proto(bank.fingerprint),
        tuple(layers),
        [Addition(a.number, a.version, own.shape[1]) for a, own in zip(stretch.additions, keys, strict=True)],
        [Removal(removal.number, removal.version) for removal in stretch.removals],
        join_chunks(keys),
        join_chunks(kv),
        # That part of the log no longer names the passages that were removed by then.
        bank.horizon if stretch.after < bank.horizon else 0,
        [Stamp(stamp.position, stamp.mark) for stamp in stretch.stamps],
        *join_terms(terms),
    )
