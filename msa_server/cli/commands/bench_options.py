"""The flags of `msa bench`. Their names are those of `vllm bench serve`, where it has them."""

import contextlib
import math
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from msa_core.errors import InvalidArgument, quoted
from msa_server.bench.grpc_backend import GrpcBackend
from msa_server.bench.outcome import Backend
from msa_server.bench.words import Words
from msa_server.bench.workload import Lengths, Traced, Work, Workload, read_trace
from msa_server.cli.options.flags import flag
from msa_server.cli.options.shared import Target, count
from msa_server.cli.target import open_target, or_default_server
from msa_server.files.questions import read_questions
from msa_server.metadata import json_object

_PROMPTS = 100
_OBJECTIVES = ("ttft", "tpot", "e2el")


class Dataset(StrEnum):
    random = "random"
    custom = "custom"


class Kind(StrEnum):
    grpc = "grpc"
    openai = "openai"
    openai_chat = "openai-chat"


@dataclass(frozen=True)
class Load:
    questions: Annotated[
        Path | None,
        flag("A file of questions, taken in turn. Default: synthetic ones.", "--questions", "--dataset-path"),
    ] = None
    dataset_name: Annotated[Dataset | None, flag("random, or custom for --questions.")] = None
    trace: Annotated[Path | None, flag("Replay this file's requests at their times.")] = None
    num_prompts: Annotated[int | None, count(f"How many to ask. Default: {_PROMPTS}, or a whole trace.")] = None
    request_rate: Annotated[float, flag("Requests a second. With inf, each goes as soon as there is a slot.")] = (
        math.inf
    )
    burstiness: Annotated[float, flag("1 is Poisson, less is burstier, and inf is even.")] = 1.0
    max_concurrency: Annotated[int | None, count("The most in flight. With no rate, this is a closed loop.")] = None
    input_len: Annotated[
        int, flag("Tokens in a synthetic question.", "--random-input-len", "--input-len", min=1, max=500_000)
    ] = 32
    output_len: Annotated[
        int, flag("The most tokens in an answer.", "--random-output-len", "--output-len", min=1, max=2**23)
    ] = 128
    random_range_ratio: Annotated[float, flag("Both lengths vary by this share either way.", min=0, max=1)] = 0.0
    write_share: Annotated[
        float, flag("The share of requests that add a document to the bank. They are deleted after.", min=0, max=0.99)
    ] = 0.0
    num_warmups: Annotated[int, count("Requests before the run, which don't count.", 0)] = 1
    seed: Annotated[int, flag("Fixes the text and the times.")] = 0

    def __post_init__(self) -> None:
        for name, value in (("--request-rate", self.request_rate), ("--burstiness", self.burstiness)):
            if not value > 0:
                raise InvalidArgument(f"{name} must be above 0, not {value:g}")
        if self.dataset_name and (self.dataset_name is Dataset.custom) != bool(self.questions):
            raise InvalidArgument("--dataset-name custom goes with --questions FILE, and random without")
        if self.trace and (self.questions or not math.isinf(self.request_rate)):
            raise InvalidArgument("--trace gives the requests and their times, so it takes no --questions or rate")

    def planner(self) -> "Planner":
        """Files are read now, so that a bad one shows before a model loads."""
        trace = read_trace(self.trace, self.num_prompts) if self.trace else []
        return Planner(
            self, trace, [case.question for case in read_questions(self.questions)] if self.questions else []
        )

    def at(self, rate: float) -> dict[str, Any]:
        """For a result. JSON has no infinity."""
        given = {"request_rate": "trace" if self.trace else rate, "burstiness": self.burstiness}
        shown = {name: "inf" if value == math.inf else value for name, value in given.items()}
        return shown | {"max_concurrency": self.max_concurrency}


class Planner:
    """Makes the runs' plans."""

    def __init__(self, load: Load, trace: list[Traced], questions: list[str]) -> None:
        self._load = load
        self._trace = trace
        self._questions = questions
        self.use(Words())

    @property
    def has_synthetic_questions(self) -> bool:
        return any(row.input_length for row in self._trace) if self._trace else not self._questions

    def use(self, words: Words) -> None:
        load = self._load
        self._workload = Workload(
            load.seed, words, Lengths(load.input_len, load.output_len, load.random_range_ratio), load.write_share
        )
        # Of other text than the runs'.
        self._warming = Workload(hash((load.seed, 1)), words, Lengths(load.input_len, 8))

    def warm_up(self) -> list[Work]:
        return self._warming.paced(self._load.num_warmups, math.inf, 1)

    def at(self, rate: float) -> list[Work]:
        if self._trace:
            return self._workload.replayed(self._trace)
        return self._workload.paced(self._load.num_prompts or _PROMPTS, rate, self._load.burstiness, self._questions)


@dataclass(frozen=True)
class Subject:
    """What is put under load."""

    target: Target
    base_url: Annotated[str | None, flag("Any server with OpenAI's API, in place of --server.", metavar="URL")] = None
    backend: Annotated[Kind | None, flag("Default: grpc, or openai-chat with --base-url.")] = None
    no_memory: Annotated[bool, flag("Use the model alone, without a bank.", "--no-memory")] = False
    ignore_eos: Annotated[bool | None, flag("Go on past end of sequence. Default: unless --questions.")] = None
    temperature: Annotated[float, flag("0 always takes the most likely token.", min=0)] = 0.0
    extra_body: Annotated[str, flag("A JSON object to add to each request to --base-url.", metavar="JSON")] = "{}"

    @contextlib.asynccontextmanager
    async def open(self, synthetic: bool) -> AsyncIterator[Backend]:
        target, ignore_eos = self.target, synthetic if self.ignore_eos is None else self.ignore_eos
        if (self.backend is Kind.grpc) if self.base_url else (self.backend not in (None, Kind.grpc) or self._extra()):
            raise InvalidArgument("--backend openai, openai-chat and --extra-body go with --base-url, and grpc without")
        if not self.base_url:
            async with open_target(or_default_server(target), attempts=1) as gateway:
                yield GrpcBackend(gateway, target.bank, not self.no_memory, ignore_eos, self.temperature)
            return

        from msa_server.bench.openai_backend import OpenAiBackend, http_session  # Slow to import.

        # Only what was asked for, since a peer may refuse a field that it doesn't know.
        bank = target.local.bank.given_bank
        memory = False if self.no_memory else {"bank": bank} if bank else None
        given = {"model": target.local.model.model, "memory": memory, "ignore_eos": ignore_eos or None}
        body = {"temperature": self.temperature} | {k: v for k, v in given.items() if v is not None} | self._extra()
        async with http_session(target.credentials.api_key.strip(), target.credentials.tls_ca) as session:
            yield OpenAiBackend(session, self.base_url, self.backend is not Kind.openai, target.bank, body)

    def _extra(self) -> dict[str, Any]:
        return json_object(self.extra_body, "--extra-body")


def parse_objectives(texts: Iterable[str]) -> dict[str, float]:
    objectives = {}
    for text in (part for given in texts for part in given.replace(",", " ").split()):
        name, _, milliseconds = text.partition(":")
        if name not in _OBJECTIVES or not _is_number(milliseconds):
            raise InvalidArgument(f"--goodput takes ttft:MS, tpot:MS and e2el:MS, not {quoted(text)}")
        objectives[name] = float(milliseconds)
    return objectives


def parse_percentiles(text: str) -> list[float]:
    parts = text.replace(",", " ").split()
    if not all(_is_number(part) and float(part) <= 100 for part in parts):
        raise InvalidArgument(f"--metric-percentiles takes numbers up to 100, such as 90,99.9, not {quoted(text)}")
    return sorted(map(float, parts))


def _is_number(text: str) -> bool:
    return text.replace(".", "", 1).isdecimal() and len(text) < 20
