"""The flags of the commands that ask and search."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import cycle
from pathlib import Path
from typing import Annotated, Any

import typer
from google.protobuf.struct_pb2 import Struct

from msa_core.proto import api
from msa_server.cli.options.amounts import Ttl, seconds_in, ttl_seconds
from msa_server.cli.options.conditions import Conditions, parse_conditions
from msa_server.cli.options.flags import flag
from msa_server.cli.options.shared import count, integers
from msa_server.client.options import ask_request
from msa_server.files.decoding import text_at

# Of AskOptions, those that the client doesn't take by the same name.
_OWN = ("routing", "decoding", "turn", "keep", "ttl", "concurrency")


class Reduce(StrEnum):
    max = "max"
    mean = "mean"
    last = "last"


@dataclass(frozen=True)
class RoutingOptions:
    top_k: Annotated[
        int | None, count("Passages that routing selects. Default: the checkpoint's, or up to 3 if adapted.")
    ] = None
    head_reduce: Annotated[Reduce | None, flag("How scores reduce over heads: max or mean.")] = None
    query_reduce: Annotated[Reduce | None, flag("How scores reduce over routing tokens.")] = None
    chunk_reduce: Annotated[Reduce | None, flag("How scores reduce over a passage's chunks: max or mean.")] = None
    cache_salt: Annotated[str, flag("Share cached prompts only with requests that give the same.")] = ""
    filter: Conditions = None
    max_rounds: Annotated[int | None, count("The most routing rounds. Default: 8, or 2 if adapted.")] = None
    rerank: Annotated[bool | None, flag("Adapted: rerank the router's candidates with a cross-encoder (default).")] = (
        None
    )
    allow_partial: Annotated[bool, flag("Go on without the shards that are down.", "--allow-partial")] = False
    user: Annotated[str, flag("Also recall this user's memories.")] = ""
    half_life: Annotated[
        str | None, flag("Adapted: prefer recent documents, whose advantage halves in this time.", metavar="SPAN")
    ] = None

    def __post_init__(self) -> None:
        # A slip shows before a model loads.
        self.conditions()
        self.routing()

    def search(self, question: str, bank: str, limit: int) -> api.SearchRequest:
        routing, filter = self.routing(), self.conditions()
        return api.SearchRequest(
            question=question,
            bank=bank,
            limit=limit,
            routing=routing,
            filter=filter,
            max_rounds=self.max_rounds,
            cache_salt=self.cache_salt,
            user=self.user,
        )

    def conditions(self) -> Struct | None:
        return parse_conditions(self.filter) if self.filter else None

    def routing(self) -> api.Routing:
        methods = {"head": self.head_reduce, "query": self.query_reduce, "chunk": self.chunk_reduce}
        reductions = {axis: f"REDUCE_{method.upper()}" for axis, method in methods.items() if method}
        return api.Routing(
            top_k=self.top_k,
            reductions=api.Reductions(**reductions),
            allow_partial=self.allow_partial,
            rerank=self.rerank,
            half_life_seconds=seconds_in(self.half_life, "--half-life") if self.half_life else None,
        )


@dataclass(frozen=True)
class DecodingOptions:
    temperature: Annotated[float | None, flag("0 takes the most likely token. Default: 0, or 1 with --choices.")] = None
    top_p: Annotated[float | None, flag("Sample from the fewest tokens that hold this much probability.")] = None
    sample_top_k: Annotated[int | None, count("Sample from this many of the most likely tokens.")] = None
    min_p: Annotated[float | None, flag("Drop tokens below this share of the most likely one's probability.")] = None
    seed: Annotated[int | None, flag("Make sampling repeatable.", min=0, max=2**64 - 1, metavar="N")] = None
    repetition_penalty: Annotated[float | None, flag("Above 1, discourage the prompt's and the answer's tokens.")] = (
        None
    )
    presence_penalty: Annotated[float | None, flag("Taken from the logit of each token that the answer has.")] = None
    frequency_penalty: Annotated[float | None, flag("The same, for each time that it has it.")] = None
    logit_bias: Annotated[list[str] | None, flag("Added to a token's logit. May be repeated.", metavar="ID=BIAS")] = (
        None
    )
    min_tokens: Annotated[int | None, count("The model can't end its answer sooner.", 0)] = None
    choices: Annotated[int | None, count("How many samples, or of the best beams, to give.")] = None
    beams: Annotated[int | None, count("Search with so many beams instead of sampling.")] = None
    length_penalty: Annotated[float | None, flag("Higher favours longer beams. Default: 1.")] = None
    json_schema: Annotated[str | None, flag("A JSON Schema, or its file, that the answer must match.")] = None
    regex: Annotated[str | None, flag("A regular expression that the answer must match.")] = None
    thinking_budget: Annotated[int | None, count("Reason first, in <think> tags, for at most so many tokens.", 0)] = (
        None
    )
    adapter: Annotated[str | None, flag("One of the nodes' --adapters.", metavar="NAME")] = None
    logprobs: Annotated[int | None, count("With --json: log-probabilities, and so many alternatives.", 0)] = None
    prompt_logprobs: Annotated[int | None, count("The same for the prompt, with its loss.", 0)] = None
    colocate: Annotated[bool, flag("Run the prompt on the node that answers, if any has both roles.", "--colocate")] = (
        False
    )
    logits: Annotated[bool, flag("With --json: each token's logits.", "--logits")] = False
    hidden_states: Annotated[bool, flag("With --json: each token's last hidden state.", "--hidden-states")] = False
    prompt_hidden_states: Annotated[bool, flag("The same for the prompt's tokens.", "--prompt-hidden-states")] = False
    prediction: Annotated[str | None, flag("Text that the answer may repeat, which makes it faster.")] = None

    def __post_init__(self) -> None:
        _ = self.values  # A slip shows before a model loads.

    @cached_property
    def values(self) -> dict[str, Any]:
        """As the client takes them."""
        try:
            bias = {int(id): float(value) for id, value in (entry.split("=") for entry in self.logit_bias or ())}
        except ValueError:
            raise typer.BadParameter(
                "it takes a token's id and a number, such as 42=-5", param_hint="--logit-bias"
            ) from None
        if (schema := self.json_schema) and not schema.lstrip().startswith("{"):
            schema = text_at(Path(schema))
        return vars(self) | {"logit_bias": bias, "json_schema": schema}


@dataclass(frozen=True)
class AskOptions:
    routing: RoutingOptions
    decoding: DecodingOptions
    select: Annotated[str | None, flag("Passage numbers to attend to instead of routing, such as 3,17.")] = None
    max_tokens: Annotated[int | None, count("The most tokens to generate. Default: 512.")] = None
    max_round_tokens: Annotated[int | None, count("The most tokens to generate in any one round.")] = None
    min_relevance: Annotated[
        float | None,
        flag("Adapted: decline if an answer is less likely than this to be in the bank. Default: 0.5.", min=0, max=1),
    ] = None
    highlight: Annotated[bool | None, flag("Adapted: repeat the best sentence before the question (default).")] = None
    max_injected_tokens: Annotated[int | None, count("The most passage tokens in the prompt. Default: 16384.", 0)] = (
        None
    )
    stop: Annotated[list[str] | None, flag("End the answer before this text. May be repeated.")] = None
    system: Annotated[str, flag("Instructions for the model.")] = ""
    turn: Annotated[
        list[str] | None, flag("An earlier message: the user's, then the answer, and so on.", metavar="TEXT")
    ] = None
    session: Annotated[str, flag("Keep the request's cache under this name, to be evicted last.", metavar="ID")] = ""
    session_seconds: Annotated[float | None, flag("How long a session lasts. Default: 600.")] = None
    priority: Annotated[int, flag("Lower goes first, with --scheduling priority.", min=-100, max=100)] = 0
    explain: Annotated[bool, flag("Also print the rounds, what each layer chose, and the timings.", "--explain")] = (
        False
    )
    keep: Annotated[bool, flag("Keep the question and the answer as memories of --user.", "--keep-turns")] = False
    ttl: Ttl = None
    concurrency: Annotated[int, count("Questions in flight at once.")] = 16

    def request(self, question: str, bank: str) -> api.AskRequest:
        options: Any = {name: value for name, value in vars(self).items() if name not in _OWN} | self.decoding.values
        options["select"] = None if self.select is None else integers(self.select, "--select", 2**63 - 1)
        turns = zip(cycle(("user", "assistant")), self.turn or ())
        options["history"] = [{"role": role, "content": text} for role, text in turns]
        options |= {"cache_salt": self.routing.cache_salt, "user": self.routing.user, "remember": self.keep}
        options["ttl"] = ttl_seconds(self.ttl) if self.ttl and self.keep else None
        request, routing = ask_request(question, bank, options), self.routing
        request.MergeFrom(
            api.AskRequest(routing=routing.routing(), filter=routing.conditions(), max_rounds=routing.max_rounds)
        )
        return request

    def batch(self, questions: list[str], bank: str) -> api.BatchAskRequest:
        return api.BatchAskRequest(requests=[self.request(q, bank) for q in questions], concurrency=self.concurrency)
