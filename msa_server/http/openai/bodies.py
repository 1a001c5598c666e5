"""The OpenAI API's requests, as ours. What we can't honour is refused."""

from itertools import takewhile
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictInt

from msa_core.errors import quoted
from msa_core.proto import api
from msa_server.client.options import AskOptions, Turn, ask_request, fitting
from msa_server.http.failures import BadParameter
from msa_server.limits import PROMPTS

# Parameters that we lack, with the values besides null that ask for nothing. Libraries send those unasked.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "modalities": (["text"],),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "store": (False,),
    "service_tier": ("auto", "default"),
}
_THINKING_BUDGETS = {"minimal": 64, "low": 256, "medium": 1024, "high": 4096}
# Ours, and theirs, by the same name.
_AS_THEY_ARE = (
    *("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("min_tokens", "beams", "length_penalty", "regex", "cache_salt"),
)
# What a reply has that the model isn't shown again.
_SENT_BACK = ("reasoning_content", "parsed")


class _Exact(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Memory(_Exact):
    """The bank to answer from."""

    bank: str = ""
    filter: dict[str, Any] | None = None
    top_k: int | None = Field(default=None, description="How many passages routing selects.")
    allow_partial: bool = False
    min_relevance: float | None = Field(default=None, description="0 answers even if nothing is relevant.")


class StreamOptions(_Exact):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = Field(default=None, description="Usage so far, in every chunk.")
    include_obfuscation: Literal[False] | None = None


class NamedSchema(_Exact):
    name: str = ""
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = Field(default=None, description="The schema is always enforced.")


class ResponseFormat(_Exact):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def constraint(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise BadParameter(
                "response_format", "'response_format' has a json_schema if, and only if, that is its type"
            )
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class Body(BaseModel):
    """What chats and completions share."""

    model_config = ConfigDict(extra="allow")
    default_max_tokens: ClassVar[int | None] = None

    model: str | None = None
    memory: Memory | bool | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | list[str | list[int]] | list[int] | None = Field(
        default=None, description="Strings or token sequences."
    )
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = Field(default=None, description="By default control tokens are spelled out.")
    truncate_prompt_tokens: int | None = Field(default=None, description="Keeps the prompt's end. -1 is what fits.")
    temperature: float | None = Field(default=None, description="Default 0, which is greedy, or 1 with `n`.")
    top_p: float | None = None
    top_k: int | None = Field(default=None, ge=-1, description="How many tokens to sample from. 0 and -1 are all.")
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    min_tokens: int | None = None
    n: int | None = None
    beams: int | None = Field(default=None, description="Beam search, which returns its best `n`.")
    length_penalty: float | None = None
    response_format: ResponseFormat | None = None
    regex: str | None = Field(default=None, description="A regular expression that the text must match.")
    priority: int | None = None
    colocate: bool | None = Field(default=None, description="Runs the prompt on the node that answers, if it can.")
    cache_salt: str | None = Field(default=None, description="Narrows which requests share cached prompts.")
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # Labels of the caller's own, which change no response.
    user: str | None = None
    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    def require_supported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if value is not None and not any(_same(value, neutral) for neutral in _NEUTRAL.get(name, ())):
                raise BadParameter(name, f"{quoted(name)} isn't supported" + " with this value" * (name in _NEUTRAL))
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise BadParameter("max_tokens", "'max_tokens' and 'max_completion_tokens' differ; give one")

    def _ask(self, question: str, adapter: str, more: AskOptions) -> api.AskRequest:
        memory = self.memory if isinstance(self.memory, Memory) else Memory()
        limits = (self.max_completion_tokens, self.max_tokens, self.default_max_tokens)
        stops: list[Any] = [self.stop] if isinstance(self.stop, str) and self.stop else list(self.stop or ())
        if stops and isinstance(stops[0], int):
            stops = [stops]
        options = AskOptions(
            filter=memory.filter,
            top_k=memory.top_k,
            allow_partial=memory.allow_partial,
            min_relevance=memory.min_relevance,
            max_tokens=next((limit for limit in limits if limit is not None), None),
            stop=[stop for stop in stops if isinstance(stop, str)],
            ignore_eos=bool(self.ignore_eos),
            choices=None if self.n == 1 else self.n,
            json_schema=self.response_format.constraint() if self.response_format else None,
            adapter=adapter,
            sample_top_k=max(0, self.top_k or 0),
            seed=None if self.seed is None else self.seed % 2**64,  # Theirs is signed.
            priority=self.priority or 0,
            colocate=bool(self.colocate),
        )
        same: Any = {name: getattr(self, name) for name in _AS_THEY_ARE}
        request = ask_request(question, memory.bank, options | same | more)
        request.decoding.skip_special_tokens = bool(self.skip_special_tokens)
        with fitting("'stop' or 'stop_token_ids'"):
            request.stopping.stop_token_ids.extend(self.stop_token_ids or ())
            request.stopping.stop_sequences.extend(api.TokenIds(ids=stop) for stop in stops if isinstance(stop, list))
        return request

    def _generation(self, ask: api.AskRequest) -> api.GenerateRequest:
        with fitting("'truncate_prompt_tokens'"):
            return api.GenerateRequest(
                sampling=ask.sampling,
                stopping=ask.stopping,
                decoding=ask.decoding,
                priority=ask.priority,
                cache_salt=ask.cache_salt,
                truncate_prompt_tokens=self.truncate_prompt_tokens,
            )


class Part(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part] | None = None
    refusal: str | None = None

    @property
    def text(self) -> str:
        if self.content is None:
            return self.refusal or ""
        return self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)


class ChatBody(Body):
    """Without `memory`, it answers from the server's own bank if that holds documents."""

    messages: list[Message] = Field(min_length=1)
    logprobs: StrictBool | None = None
    top_logprobs: int | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high"] | None = None
    thinking_budget: int | None = Field(default=None, description="In tokens, in place of `reasoning_effort`.")

    def with_memory(self, adapter: str) -> api.AskRequest:
        """A native checkpoint retrieves before it answers, and a client is shown that as reasoning."""
        if self.truncate_prompt_tokens not in (None, -1):
            raise BadParameter("truncate_prompt_tokens", "'truncate_prompt_tokens' needs 'memory': false in a chat")
        request = self._chat(adapter)
        request.decoding.show_retrieval = True
        return request

    def _chat(self, adapter: str) -> api.AskRequest:
        system = [message.text for message in takewhile(lambda m: m.role in ("system", "developer"), self.messages)]
        turns: list[Turn] = []
        for index, message in enumerate(self.messages):
            # A reply that is sent back has its other fields, all empty.
            if extras := [
                name for name, value in (message.model_extra or {}).items() if value and name not in _SENT_BACK
            ]:
                raise BadParameter(f"messages.{index}", f"{quoted(extras[0])} isn't supported in a message")
            if message.content is None and not message.refusal:
                raise BadParameter(f"messages.{index}.content", f"'messages.{index}.content' is required")
            if message.role == "user" or message.role == "assistant":
                turns.append({"role": message.role, "content": message.text})
            elif turns:
                raise BadParameter(f"messages.{index}", f"a {message.role} message must come before the others")
        if not turns or turns[-1]["role"] != "user":
            raise BadParameter("messages", "the last message must be the user's")
        if self.top_logprobs and not self.logprobs:
            raise BadParameter("top_logprobs", "'top_logprobs' needs 'logprobs'")
        budget = self.thinking_budget
        more = AskOptions(
            system="\n\n".join(system),
            history=turns[:-1],
            logprobs=self.top_logprobs or 0 if self.logprobs else None,
            thinking_budget=_THINKING_BUDGETS.get(self.reasoning_effort or "") if budget is None else budget,
        )
        return self._ask(turns[-1]["content"], adapter, more)

    def without_memory(self, adapter: str) -> api.GenerateRequest:
        ask = self._chat(adapter)
        request = self._generation(ask)
        request.chat.CopyFrom(api.Chat(system=ask.system, history=ask.history, message=ask.question))
        return request


class CompletionBody(Body):
    """Without `memory`, it is an ordinary language model."""

    default_max_tokens: ClassVar[int | None] = 16

    prompt: str | list[int] | list[str] | list[list[int]]
    parse_control_tokens: bool = Field(default=False, description="Read <|im_end|> and the like as control tokens.")
    logprobs: StrictInt | Literal[False] | None = None
    echo: bool | None = Field(default=None, description="With `logprobs`, the prompt's too. Not in a stream.")

    def generations(self, adapter: str) -> list[api.GenerateRequest]:
        """One for each prompt."""
        is_list = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: Any = self.prompt if is_list else [self.prompt]
        if len(prompts) > PROMPTS:
            raise BadParameter("prompt", f"'prompt' has {len(prompts)} prompts, and the limit is {PROMPTS}")
        return [self._continuation(prompt, adapter) for prompt in prompts]

    def _continuation(self, prompt: Any, adapter: str) -> api.GenerateRequest:
        if self.echo and self.stream:
            raise BadParameter("echo", "'echo' isn't supported in a stream")
        logprobs = None if self.logprobs is False else self.logprobs
        # The prompt's tokens come with their scores.
        ask = self._ask("", adapter, {"logprobs": logprobs, "prompt_logprobs": logprobs or 0 if self.echo else None})
        request = self._generation(ask)
        with fitting("'prompt'"):
            given = {"text": prompt} if isinstance(prompt, str) else {"token_ids": {"ids": prompt}}
            request.MergeFrom(api.GenerateRequest(parse_control_tokens=self.parse_control_tokens, **given))
        if self.memory:
            request.memory.CopyFrom(api.Memory(bank=ask.bank, routing=ask.routing, filter=ask.filter))
        return request


def _same(value: object, other: object) -> bool:
    """To Python 0 is False, and 1 is True."""
    return value == other and isinstance(value, bool) == isinstance(other, bool)
