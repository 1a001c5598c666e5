"""Has a bank's cross-encoder score texts for one question."""

from collections.abc import Iterable, Mapping

from msa_core.checkpoint.encoder_files import NONE
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.ranking import Scores
from msa_server.gateway.text.languages import is_english_question, may_be_english

# More than a reranker reads.
_TEXT_CHARACTERS = 4000
# Of each passage, enough to tell its language.
_SAMPLE_CHARACTERS = 200


class Reranker:
    def __init__(self, nodes: Dispatcher, bank: Bank, question: str, candidates: Iterable[str]) -> None:
        """The `candidates` decide which model it is, once, so that all of a question's logits compare."""
        settings = bank.settings
        sample = "\n".join(text[:_SAMPLE_CHARACTERS] for text in candidates)
        self.english = settings.english_reranker != NONE and is_english_question(question) and may_be_english(sample)
        self.name = settings.english_reranker if self.english else settings.reranker
        self.tokens = 0
        self._pin = bank.fingerprint.encoders[self.name]
        self._nodes = nodes
        self._question = question

    async def logits(self, texts: Mapping[int, str]) -> Scores:
        if not texts:
            return {}
        cut = [text[:_TEXT_CHARACTERS] for text in texts.values()]
        scored = await self._nodes.rerank(self.name, self._pin, self._question, cut)
        self.tokens += scored.tokens
        return dict(zip(texts, scored.logits, strict=True))
