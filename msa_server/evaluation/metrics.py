"""Scores for retrieval and for answers. docs/evaluation.md defines them."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

RECALL_AT = (1, 3, 5, 16)
_ARTICLES = frozenset(("a", "an", "the"))


def recall(ranked_ids: Sequence[str], relevant: Sequence[str], k: int) -> float:
    """The share of `relevant` among the first k documents. A document counts once, at its best passage."""
    first = list(dict.fromkeys(ranked_ids))[:k]
    return len(set(first) & set(relevant)) / len(set(relevant))


def reciprocal_rank(ranked_ids: Sequence[str], relevant: Sequence[str]) -> float:
    return next((1 / rank for rank, id in enumerate(dict.fromkeys(ranked_ids), 1) if id in relevant), 0.0)


def precision(ids: Sequence[str], relevant: Sequence[str]) -> float:
    return len(set(ids) & set(relevant)) / max(1, len(set(ids)))


def contains(reply: str, answers: Sequence[str]) -> float:
    text = f" {' '.join(words(reply))} "
    return float(any((answer := words(a)) and f" {' '.join(answer)} " in text for a in answers))


def exact_match(reply: str, answers: Sequence[str]) -> float:
    return float(any(words(reply) == words(answer) for answer in answers))


def f1(reply: str, answers: Sequence[str]) -> float:
    said = Counter(words(reply))
    expected = [Counter(words(answer)) for answer in answers]
    return max(2 * (said & gold).total() / max(1, said.total() + gold.total()) for gold in expected)


def words(text: str) -> list[str]:
    """Without case, punctuation or articles."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    bare = "".join(c for c in folded if not (unicodedata.category(c).startswith("P") or c in "$+<=>^`|~"))
    return [word for word in bare.split() if word not in _ARTICLES]
