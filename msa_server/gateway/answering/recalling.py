"""Chooses the memories to read. People don't say things in their questions' words, so a weak match is enough."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from msa_server.gateway.answering.found import Found
from msa_server.gateway.ranking.recency import OFF_SUBJECT_LOGIT, is_echo, only_asks
from msa_server.gateway.text.templates import Passage

# So many hits are looked at, since a question's own echoes come first among them.
MEMORIES_SEEN = 12
# A memory that scores so many logits less than the best one is about something else.
_RIVAL_LOGITS = 5.0


def recalled(ranked: Sequence[Passage], rivals: Collection[int], found: Found, is_lenient: bool) -> list[Passage]:
    """Those of `ranked` to read: the documents among `rivals`, and the memories that bear on the question."""
    if not found.logits or not any(passage.is_memory for passage in ranked):
        return [passage for passage in ranked if passage.number in rivals]
    logits = {passage.number: found.logits.get(passage.number, OFF_SUBJECT_LOGIT) for passage in ranked}
    on_subject = [each for each in ranked if logits[each.number] > OFF_SUBJECT_LOGIT and (is_lenient or rivals)]
    sources = [each for each in on_subject if not is_echo(each)] or [each for each in on_subject if not only_asks(each)]
    least = max((logits[each.number] for each in sources), default=0) - _RIVAL_LOGITS
    close = {each.number for each in sources if logits[each.number] >= least and (each.is_memory or rivals)}
    documents = {each.number for each in ranked if not each.is_memory and each.number in rivals}
    wanted = close | documents | {found.revision}
    return [replace(each, is_update=each.number == found.revision) for each in ranked if each.number in wanted]
