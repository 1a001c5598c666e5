"""/v1/embeddings, and /v1/rerank as Cohere, Jina and vLLM have it."""

import base64
from array import array
from pathlib import PurePath
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from msa_core.errors import quoted
from msa_core.proto import api
from msa_server.client.options import fitting
from msa_server.gateway.access.guard import Guard
from msa_server.http.failures import BadParameter
from msa_server.http.openai.bodies import Exact
from msa_server.http.openai.names import ModelNames, bank_named
from msa_server.http.openai.scores import chance


class EmbeddingsBody(Exact):
    model: str | None = None
    input: str | list[str] | list[int] | list[list[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    input_type: Literal["query", "passage", "document"] | None = None
    user: str | None = None

    def texts(self) -> list[str]:
        given = [self.input] if isinstance(self.input, str) else self.input
        if texts := [text for text in given if isinstance(text, str)]:
            return texts
        raise BadParameter(
            "input",
            "'input' takes text, and no other tokenizer's ids; in LangChain, set check_embedding_ctx_length=False",
        )


class Text(BaseModel):
    text: str


class RerankBody(Exact):
    model: str | None = None
    query: str
    documents: list[str | Text]
    top_n: int | None = Field(default=None, ge=0)
    return_documents: bool | None = None


def embedding_routes(guard: Guard, names: ModelNames, encoders: set[str]) -> APIRouter:
    """`encoders` are the names of the models that new banks get."""
    routes = APIRouter(prefix="/v1", tags=["OpenAI"])

    def bank_of(model: str | None) -> str:
        """Any name of ours will do. One of another service's models won't, since its vectors would differ."""
        if not any(model in (name, PurePath(name).name) for name in encoders):
            names.adapter_of(model)
        return bank_named(model)

    @routes.post("/embeddings")
    async def embed(body: EmbeddingsBody) -> dict[str, Any]:
        """From the encoder that new banks get, or with the model `bank:NAME` from that bank's."""
        with fitting("'input'"):
            request = api.EmbedRequest(
                texts=body.texts(), bank=bank_of(body.model), questions=body.input_type == "query"
            )
        found = await guard.embed(request)
        if body.dimensions not in (None, width := len(found.embeddings[0].values)):
            raise BadParameter(
                "dimensions", f"{quoted(_shown(found.model))} has {width} dimensions, and no other number"
            )
        data = [
            {"object": "embedding", "index": index, "embedding": _encoded(embedding, body.encoding_format)}
            for index, embedding in enumerate(found.embeddings)
        ]
        return {"object": "list", "data": data, "model": _shown(found.model), "usage": _usage(found.tokens)}

    @routes.post("/rerank")
    async def rerank(body: RerankBody) -> dict[str, Any]:
        """The best first, each with a score from 0 to 1."""
        texts = [each if isinstance(each, str) else each.text for each in body.documents]
        with fitting("'query' or 'documents'"):
            request = api.RerankRequest(question=body.query, texts=texts, bank=bank_of(body.model))
        found = await guard.rerank(request)
        results = [
            {"index": index, "relevance_score": chance(logit)}
            | ({} if body.return_documents is False else {"document": {"text": texts[index]}})
            for index, logit in sorted(enumerate(found.logits), key=lambda entry: -entry[1])[: body.top_n or None]
        ]
        return {"model": _shown(found.model), "results": results, "usage": _usage(found.tokens)}

    return routes


def _encoded(embedding: api.Embedding, format: str | None) -> str | list[float]:
    return base64.b64encode(array("f", embedding.values)).decode() if format == "base64" else list(embedding.values)


def _shown(model: str) -> str:
    """A folder's path is the operator's business."""
    return PurePath(model).name if PurePath(model).is_absolute() else model


def _usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
