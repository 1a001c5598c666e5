"""The baselines, which rank texts in this process. Each gives the indices of a question's best texts, in order."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import Protocol

from msa_core.errors import InvalidArgument
from msa_server.progress import open_encoder

DENSE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# The pipeline fuses so many of each ranking by their reciprocal ranks, with the usual offset, and reranks the best.
_FUSED = 128
_RANK_OFFSET = 60
_RERANKED = 32


class Retriever(Protocol):
    def rank(self, question: str, depth: int) -> list[int]: ...


def require_bm25() -> None:
    if not find_spec("bm25s"):
        raise InvalidArgument("the BM25 baseline needs the `eval` extra: pip install 'msa-server[eval]'")


class Bm25:
    """The library's defaults: Lucene's formula and English stop words."""

    def __init__(self, texts: Sequence[str], stemming: str | None = None) -> None:
        """`stemming` is a language."""
        import bm25s
        from Stemmer import Stemmer

        logging.getLogger("bm25s").setLevel(logging.WARNING)
        stemmer = Stemmer(stemming) if stemming else None
        self._tokenize = partial(bm25s.tokenize, stemmer=stemmer, return_ids=False, show_progress=False)
        corpus = self._tokenize(list(texts))
        if not any(corpus):
            raise InvalidArgument("the bank has no words for BM25 to index")
        self._size = len(texts)
        self._index = bm25s.BM25()
        self._index.index(corpus, show_progress=False)

    def rank(self, question: str, depth: int) -> list[int]:
        return [index for index, _ in self.scored(question, depth)]

    def scored(self, question: str, depth: int) -> list[tuple[int, float]]:
        found = self._index.retrieve(self._tokenize([question]), k=min(depth, self._size), show_progress=False)
        return list(zip(found.documents[0].tolist(), found.scores[0].tolist(), strict=True))


class Dense:
    """By the cosine of a sentence encoder's vectors, at a text's best window."""

    def __init__(self, model: str, texts: Sequence[str]) -> None:
        import torch

        from msa_core.models.encoders import SentenceEncoder

        self._encoder = SentenceEncoder(
            open_encoder(model), torch.device("cuda" if torch.cuda.is_available() else "cpu")
        )
        batches = self._encoder.texts(texts)
        self._owners = [index for batch in batches for index in batch.indices]
        self._keys = torch.cat(list(map(self._encoder.vectors, batches)))

    def rank(self, question: str, depth: int) -> list[int]:
        [query] = self._encoder.vectors(self._encoder.question(question))
        rows = (self._keys @ query).topk(min(2 * depth, len(self._keys))).indices.tolist()
        return list(dict.fromkeys(self._owners[row] for row in rows))[:depth]


class Pipeline:
    """BM25 with stemming and a sentence encoder, fused, and then a cross-encoder."""

    def __init__(self, encoder: str, reranker: str, texts: Sequence[str]) -> None:
        import torch

        from msa_core.models.encoders import CrossEncoder

        self._texts = texts
        self._reranker = CrossEncoder(
            open_encoder(reranker), torch.device("cuda" if torch.cuda.is_available() else "cpu")
        )
        self._bm25 = Bm25(texts, _language_of(texts))
        self._dense = Dense(encoder, texts)

    def rank(self, question: str, depth: int) -> list[int]:
        fused: Counter[int] = Counter()
        matching = [index for index, score in self._bm25.scored(question, _FUSED) if score > 0]
        for ranking in (self._dense.rank(question, _FUSED), matching):
            fused.update({index: 1 / (_RANK_OFFSET + rank) for rank, index in enumerate(ranking, 1)})
        order = [index for index, _ in fused.most_common()]
        logits: dict[int, float] = {}
        for batch in self._reranker.pairs(question, [self._texts[index] for index in order[:_RERANKED]]):
            logits |= self._reranker.logits(batch)
        reranked = [order[place] for place in sorted(logits, key=lambda place: -logits[place])]
        return [*reranked, *order[_RERANKED:]][:depth]


def _language_of(texts: Sequence[str]) -> str:
    """For the stemmer: Russian if the texts are mostly in Cyrillic, and otherwise English."""
    letters = [letter for text in texts[:100] for letter in text if letter.isalpha()]
    return "russian" if 2 * sum("\u0400" <= letter <= "\u04ff" for letter in letters) > len(letters) else "english"
