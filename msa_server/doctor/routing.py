"""The memory node's scan against the formula that it computes."""

import torch
from torch.testing import assert_close

from msa_core.selftest.operators import ModelShape
from msa_server.launcher.routing_trial import route

REMEDY = "Mend any kernel's failure above first. A memory node can also run with --device cpu and MSA_KERNELS=none"
_PASSAGES = 1500
_CHUNKS = 3
_QUERY_TOKENS = (1, 20, 70)
_TOP_K = 16


def check_routing(shape: ModelShape, dtype: torch.dtype, int8: bool, device: torch.device) -> str:
    random = torch.Generator().manual_seed(0)
    key = (shape.heads.kv, shape.heads.size)
    passages = torch.randn(_PASSAGES, _CHUNKS, *key, generator=random).to(dtype)
    queries = [torch.randn(tokens, *key, generator=random) for tokens in _QUERY_TOKENS]
    for query, hits in zip(queries, route(passages, queries, _TOP_K, int8, device), strict=True):
        scores = torch.einsum("thd,pchd->ptc", query.double(), passages.double()).amax((1, 2)).float()
        best = scores.topk(_TOP_K).values
        # Passages are compared by their true scores, since two that nearly tie may come in either order.
        assert_close(scores[[hit.number for hit in hits]], best, atol=1e-3, rtol=0)
        assert_close(torch.tensor([hit.score for hit in hits]), best, atol=1e-3, rtol=0)
    return f"the scan on {device} finds the exact top {_TOP_K} of {_PASSAGES:,} passages"
