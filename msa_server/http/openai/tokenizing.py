"""/tokenize and /detokenize, as vLLM has them."""

from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from msa_core.proto import api
from msa_server.client.options import fitting
from msa_server.gateway.access.guard import Guard
from msa_server.http.failures import BadParameter
from msa_server.http.openai.chat_body import ChatBody, Message, Tool
from msa_server.http.openai.names import ModelNames


class TokenizeBody(BaseModel):
    """Either `prompt` or `messages`."""

    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    prompt: str | None = None
    messages: list[Message] | None = Field(default=None, min_length=1)
    tools: list[Tool] | None = None
    add_special_tokens: bool = Field(default=True, description="What the tokenizer puts before a `prompt`.")
    add_generation_prompt: Literal[True] = True
    parse_control_tokens: bool = Field(default=False, description="As in a completion.")
    return_token_strs: bool | None = None

    def request(self) -> api.TokenizeRequest:
        if (self.prompt is None) == (self.messages is None):
            raise BadParameter("prompt", "give either 'prompt' or 'messages'")
        if self.messages:
            return api.TokenizeRequest(chat=ChatBody(messages=self.messages, tools=self.tools).without_memory("").chat)
        with fitting("'prompt'"):
            bare = not self.add_special_tokens
            return api.TokenizeRequest(text=self.prompt, parse_control_tokens=self.parse_control_tokens, bare=bare)


class DetokenizeBody(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    tokens: list[int]


def tokenizer_routes(guard: Guard, names: ModelNames) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"])

    @routes.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> dict[str, Any]:
        """The tokens that a completion, or a chat without memory, would have as its prompt."""
        names.adapter_of(body.model)
        request = body.request()
        request.with_pieces = bool(body.return_token_strs)
        found = await guard.tokenize(request)
        pieces = list(found.pieces) if body.return_token_strs else None
        tokens = list(found.token_ids)
        return {"count": len(tokens), "max_model_len": found.max_model_len, "tokens": tokens, "token_strs": pieces}

    @routes.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> dict[str, str]:
        names.adapter_of(body.model)
        with fitting("'tokens'"):
            request = api.DetokenizeRequest(token_ids=body.tokens)
        return {"prompt": (await guard.detokenize(request)).text}

    return routes
