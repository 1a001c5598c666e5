"""The baselines' rankings. Each gives, for every question, the indices of its best texts in order."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec

from msa_core.errors import InvalidArgument, describe, quoted

DENSE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# What the model was trained with.
_DENSE_TOKENS = 256
_DENSE_BATCH = 32


def require_bm25() -> None:
    if not find_spec("bm25s"):
        raise InvalidArgument("the BM25 baseline needs the `eval` extra: pip install 'msa-server[eval]'")


def bm25(texts: Sequence[str], questions: Sequence[str], depth: int) -> list[list[int]]:
    """The library's defaults: Lucene's formula, English stop words, no stemming."""
    import bm25s

    logging.getLogger("bm25s").setLevel(logging.WARNING)
    corpus, asked = (bm25s.tokenize(list(each), return_ids=False, show_progress=False) for each in (texts, questions))
    if not any(corpus):
        raise InvalidArgument("the bank has no words for BM25 to index")
    index = bm25s.BM25()
    index.index(corpus, show_progress=False)
    rankings: list[list[int]] = index.retrieve(asked, k=min(depth, len(texts)), show_progress=False)[0].tolist()
    return rankings


def dense(model: str, texts: Sequence[str], questions: Sequence[str], depth: int) -> list[list[int]]:
    """By the cosine of mean-pooled states, as sentence-transformers computes it."""
    import torch
    from transformers import AutoModel, AutoTokenizer
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    try:
        tokenizer, encoder = AutoTokenizer.from_pretrained(model), AutoModel.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"can't load the dense model {quoted(model)}: {describe(error)[:200]}") from None
    device = "cuda" if torch.cuda.is_available() else "cpu"
    encoder.to(device)

    @torch.inference_mode()
    def embed(strings: Sequence[str]) -> torch.Tensor:
        rows = []
        for start in range(0, len(strings), _DENSE_BATCH):
            some = list(strings[start : start + _DENSE_BATCH])
            batch = tokenizer(some, padding=True, truncation=True, max_length=_DENSE_TOKENS, return_tensors="pt")
            states = encoder(**batch.to(device)).last_hidden_state
            rows.append((states * batch["attention_mask"][..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(rows), dim=-1)

    keys = embed(texts)
    return [(keys @ query).topk(min(depth, len(keys))).indices.tolist() for query in embed(questions)]
