"""Joins the encoder's ranking with that of the terms, and then with the reranker's."""

from collections.abc import Sequence

from msa_core.routing import Hit
from msa_server.gateway.ranking import Scores

# Each ranking is scaled by so many of its hits, so that asking for more only adds to the end.
DEPTH = 128
# Terms count in full once some passage has this share of the question. Less is mostly chance, or another language.
_TELLING_SHARE = 0.3
# The router's score is worth so many of the reranker's logits: in a close call, and otherwise only to break ties.
_CLOSE_CALL_WEIGHT = 12.0
_USUAL_WEIGHT = 0.1
# In a close call the best logit is above the first of these, and leads the fifth best by less than the second.
_GOOD_LOGIT = 2.0
_CLEAR_LEAD = 4.0
_RIVALS = 5


def fuse(by_meaning: Sequence[Hit], by_terms: Sequence[Hit]) -> Scores:
    """The router's scores. The best of both rankings gets 1, and those past the depth of both get less than 0."""
    meaning = _scaled(by_meaning, by_meaning[:DEPTH][-1].score if by_meaning else 0)
    terms = _scaled(by_terms, by_terms[DEPTH - 1].score if len(by_terms) >= DEPTH else 0)
    trust = min(1.0, by_terms[0].score / _TELLING_SHARE) if by_terms else 0
    scores = {}
    for number in meaning.keys() | terms.keys():
        own = [weight * side[number] / 2 for side, weight in ((meaning, 1), (terms, trust)) if number in side]
        scores[number] = sum(score for score in own if score > 0) or max(own)
    return scores


def with_router(logits: Scores, routed: Scores) -> Scores:
    """Where many passages are on the subject, the reranker tells them apart no better than the router does."""
    highest = sorted(logits.values(), reverse=True)[:_RIVALS]
    is_close_call = len(highest) == _RIVALS and highest[0] > _GOOD_LOGIT and highest[0] - highest[-1] < _CLEAR_LEAD
    weight = _CLOSE_CALL_WEIGHT if is_close_call else _USUAL_WEIGHT
    top = max(routed.values())
    return {number: logit + weight * (routed.get(number, 0) - top) for number, logit in logits.items()}


def followed_by(reranked: Scores, routed: Scores) -> Scores:
    """With the passages that weren't reranked after all that were, in the router's order."""
    shift = min(reranked.values()) - max(routed.values()) - 1
    return {number: score + shift for number, score in routed.items()} | reranked


def _scaled(hits: Sequence[Hit], floor: float) -> Scores:
    """The best gets 1, and `floor` 0."""
    if not hits:
        return {}
    top = hits[0].score
    return {number: 1 - (top - score) / (top - floor or 1) for number, score in hits}
