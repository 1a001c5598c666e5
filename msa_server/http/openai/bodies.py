"""The OpenAI API's requests, as ours. What would change the answer, and can't be honoured, is refused."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from msa_core.errors import quoted
from msa_core.proto import api
from msa_server.client.options import AskOptions, ask_request, fitting
from msa_server.http.failures import BadParameter
from msa_server.limits import PROMPTS

# Parameters that we lack, with the values besides null that ask for nothing. Libraries send those unasked.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "modalities": (["text"],),
}
# They tune OpenAI's own service, or label a request for it.
TUNING = frozenset(
    """access_programs metadata moderation prompt_cache_key prompt_cache_options prompt_cache_retention
    safety_identifier service_tier storage_routing store user verbosity""".split()  # noqa: SIM905
)
# Ours, and theirs, by the same name.
_AS_THEY_ARE = (
    *("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("min_tokens", "beams", "length_penalty", "regex", "cache_salt"),
)


def require_none_changes_the_answer(unknown: dict[str, Any] | None, neutral: Mapping[str, Sequence[object]]) -> None:
    for name, value in (unknown or {}).items():
        if value is not None and name not in TUNING and not any(_same(value, each) for each in neutral.get(name, ())):
            raise BadParameter(name, f"{quoted(name)} isn't supported" + " with this value" * (name in neutral))


class Exact(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Memory(Exact):
    """The bank to answer from."""

    bank: str = ""
    filter: dict[str, Any] | None = None
    top_k: int | None = Field(default=None, description="How many passages routing selects.")
    allow_partial: bool = False
    min_relevance: float | None = Field(default=None, description="0 answers even if nothing is relevant.")
    half_life: float | None = Field(default=None, description="In seconds. Prefers recent documents.")
    user: str = Field(default="", description="Whose memories a chat may recall.")
    remember: bool = Field(default=False, description="Keeps the chat's turns as memories of that user.")
    ttl: float | None = Field(default=None, description="The seconds that they are kept for.")
    sources: bool | None = Field(
        default=None, description="Lists them after the text. Default: if the model is a bank."
    )


class StreamOptions(Exact):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = Field(default=None, description="Usage so far, in every chunk.")
    include_obfuscation: bool | None = None


class NamedSchema(Exact):
    name: str = ""
    description: str | None = None
    definition: dict[str, Any] = Field(default={"type": "object"}, alias="schema")
    strict: bool | None = Field(default=None, description="The schema is always enforced.")


class ResponseFormat(Exact):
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


class PredictedPart(Exact):
    type: Literal["text"]
    text: str


class Prediction(Exact):
    """Text that the answer is expected to repeat. It changes only the speed."""

    type: Literal["content"]
    content: str | list[PredictedPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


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
    prediction: Prediction | None = None
    no_speculation: bool | None = None
    priority: int | None = None
    colocate: bool | None = Field(default=None, description="Runs the prompt on the node that answers, if it can.")
    cache_salt: str | None = Field(default=None, description="Narrows which requests share cached prompts.")
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def require_supported(self) -> None:
        require_none_changes_the_answer(self.model_extra, _NEUTRAL)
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
            half_life=memory.half_life,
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
            prediction=self.prediction.text if self.prediction else None,
            no_speculation=bool(self.no_speculation),
        )
        same: Any = {name: getattr(self, name) for name in _AS_THEY_ARE}
        if self.top_p == 0:  # It leaves only the likeliest token.
            same |= {"top_p": None, "sample_top_k": 1}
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
        if isinstance(self.memory, Memory) and (self.memory.user or self.memory.remember):
            raise BadParameter("memory", "only a chat can recall or keep a user's memories")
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
