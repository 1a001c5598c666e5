"""Embed and Rerank: the retrieval models, on a caller's own texts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msa_core.checkpoint.encoder_files import NONE
from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_server import limits
from msa_server.gateway.access.admission import Admission
from msa_server.gateway.access.ledger import Ledger
from msa_server.gateway.answering.reranking import Reranker
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.changing.models import ServedModels
from msa_server.gateway.serving import Serving


class EncodingCalls:
    def __init__(self, models: ServedModels, ledger: Ledger, admission: Admission) -> None:
        self._models = models
        self._ledger = ledger
        self._admission = admission

    async def embed(self, request: api.EmbedRequest) -> api.EmbedResponse:
        with self._admitted(request.texts) as serving:
            bank = await _bank_with(serving, request.bank, "encoder")
            name = bank.settings.encoder
            found = await serving.nodes.embed(name, bank.fingerprint.encoders[name], request.texts, request.questions)
        self._ledger.count(request.bank, found.tokens, 0)
        width = len(found.values) // len(request.texts)
        vectors = (found.values[start : start + width] for start in range(0, len(found.values), width))
        embeddings = [api.Embedding(values=values) for values in vectors]
        return api.EmbedResponse(embeddings=embeddings, model=name, tokens=found.tokens)

    async def rerank(self, request: api.RerankRequest) -> api.RerankResponse:
        if not request.question.strip():
            raise InvalidArgument("the question is empty")
        limits.require_short("the question", request.question, limits.RERANKED_QUESTION_CHARACTERS)
        with self._admitted(request.texts) as serving:
            bank = await _bank_with(serving, request.bank, "reranker")
            reranker = Reranker(serving.nodes, bank, request.question, request.texts)
            logits = await reranker.logits(dict(enumerate(request.texts)))
        self._ledger.count(request.bank, reranker.tokens, 0)
        return api.RerankResponse(logits=logits.values(), model=reranker.name, tokens=reranker.tokens)

    @contextmanager
    def _admitted(self, texts: Sequence[str]) -> Iterator[Serving]:
        limits.require_between("the number of texts", len(texts), 1, limits.TEXTS)
        limits.require_between("the texts' characters", sum(map(len, texts)), 0, limits.PROMPT_CHARACTERS)
        self._ledger.require_tokens()
        with self._admission.admitting(), self._models.held() as serving:
            yield serving


async def _bank_with(serving: Serving, name: str, model: str) -> Bank:
    """The bank of that name, or with none a stand-in that has the default models."""
    directory = serving.directory
    bank = await directory.bank(name) if name else None
    bank = bank if bank and bank.uuid else await directory.with_default_encoders()
    if getattr(bank.settings, model) in ("", NONE):
        raise InvalidArgument(f"{'the bank' if name else 'this server'} has no {model}")
    return bank
