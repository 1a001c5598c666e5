"""The groups of flags that several commands share."""

from dataclasses import dataclass
from enum import StrEnum
from itertools import cycle
from pathlib import Path
from typing import Annotated

import typer
from google.protobuf.struct_pb2 import Struct

from msa_core.checkpoint import Checkpoint
from msa_core.proto import api
from msa_core.settings import NodeSettings
from msa_server.cli.commands import flag
from msa_server.cli.conditions import parse_conditions
from msa_server.cli.security import Credentials
from msa_server.launcher.defaults import CPU_MODEL, CUDA_MODEL, default_data, default_model
from msa_server.launcher.layout import catalog_file
from msa_server.progress import open_checkpoint
from msa_server.services import DEFAULT_BANK

_INT32 = 2**31 - 1
_ROLES = (api.ROLE_USER, api.ROLE_ASSISTANT)

Json = Annotated[bool, flag("Print JSON, and nothing else, on standard output.", "--json")]
Host = Annotated[str, flag("The address to listen on.")]
Background = Annotated[bool, flag("With --server: return at once, and let it carry on.", "--background")]
Catalog = Annotated[str | None, flag("A PostgreSQL catalog, in place of SQLite in the data folder.", metavar="URL")]
DrainSeconds = Annotated[float, flag("How long running calls get after SIGTERM.", min=0)]
Port = Annotated[int, flag("The gRPC port; 0 picks a free one.")]


def count(help: str, least: int = 1) -> object:
    return flag(help, min=least, max=_INT32, metavar="N")


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[
        str | None, flag(f"A hub name or a folder. Default: {CUDA_MODEL} with CUDA, else {CPU_MODEL}.")
    ] = None
    revision: Annotated[str | None, flag("The hub branch, tag or commit.")] = None

    def open(self, device: str = "auto") -> Checkpoint:
        return open_checkpoint(self.model or default_model(device), self.revision)


@dataclass(frozen=True)
class NodeOptions:
    device: Annotated[str, flag("auto, cpu, cuda or cuda:N.")] = NodeSettings.device
    dtype: Annotated[str, flag("auto, float32, bfloat16 or float16.")] = NodeSettings.dtype
    weights: Annotated[str, flag("auto, int8 (CPU only) or full. With --dtype, auto is full.")] = NodeSettings.weights
    attention: Annotated[str, flag("auto, torch or flash.")] = NodeSettings.attention
    block_size: Annotated[int | None, count("Tokens per KV block. Default: 16, or 256 with flash-attn.")] = None
    kv_tokens: Annotated[int | None, count("Tokens in each node's KV pool or cache. Default: from the memory.")] = None
    kv_utilization: Annotated[
        float | None, flag("The share of free memory for KV. Default: 0.8 on a GPU, 0.15 on a CPU.", min=0.001, max=1)
    ] = None
    kv_watermark: Annotated[float, flag("The share of a pool that new requests leave free.", min=0, max=1)] = (
        NodeSettings.kv_watermark
    )
    kv_dtype: Annotated[str, flag("auto or int8: KV in decode pools and on the way there.")] = NodeSettings.kv_dtype
    swap_tokens: Annotated[int | None, count("Host memory for preempted requests; 0 computes them again.", 0)] = None
    prefix_cache: Annotated[bool, flag("Keep KV for prompts that open alike.")] = NodeSettings.prefix_cache
    shared_cache: Annotated[str | None, flag("Valkey or Redis, for prefill nodes to share KV.", metavar="URL")] = None
    step_tokens: Annotated[int | None, count("Tokens per forward pass. Default: 512 on a CPU, 8192 on a GPU.")] = None
    scheduling: Annotated[str, flag("fcfs, prefill-first or priority.")] = NodeSettings.scheduling
    speculation: Annotated[bool, flag("Guess tokens from the prompt, and check them.")] = NodeSettings.speculation
    key_dtype: Annotated[str, flag("Routing keys in memory: auto, int8 or full. Scores are exact with each.")] = (
        NodeSettings.key_dtype
    )
    routing_index: Annotated[bool, flag("Route large shards through an index: faster, and approximate.")] = (
        NodeSettings.routing_index
    )
    kv_placement: Annotated[str, flag("Where pooled K/V sit: auto, device or host.")] = NodeSettings.kv_placement
    memory_fraction: Annotated[float, flag("The share of each GPU's memory to use.", min=0, max=1)] = (
        NodeSettings.memory_fraction
    )
    max_waiting: Annotated[int, count("Requests that may wait on a node.")] = NodeSettings.max_waiting
    stall_seconds: Annotated[float, flag("A node whose step takes longer is unhealthy.", min=0.001)] = (
        NodeSettings.stall_seconds
    )
    threads: Annotated[int | None, count("Compute threads per process.")] = None

    def settings(self) -> NodeSettings:
        return NodeSettings(**vars(self))


@dataclass(frozen=True)
class BankOptions:
    given_bank: Annotated[str | None, flag(f"The bank's name. Default: {DEFAULT_BANK}.", "--bank")] = None
    passage_tokens: Annotated[
        int | None,
        count("New banks: tokens per passage; 0 keeps documents whole. Default: 2048 native, 384 adapted.", 0),
    ] = None
    cosine: Annotated[bool | None, flag("New native banks: score by cosine.")] = None
    pooled_kv: Annotated[bool | None, flag("New adapted banks: keep pooled K/V beside the routing keys (default).")] = (
        None
    )
    router_layers: Annotated[str | None, flag("New adapted banks: the layers that route. Default: 0,1,2,4.")] = None
    router_heads: Annotated[int | None, count("New adapted banks: the router's heads. Default: 1.")] = None
    router_head_dim: Annotated[int | None, count("New adapted banks: each head's width.")] = None

    @property
    def bank(self) -> str:
        return self.given_bank or DEFAULT_BANK

    def settings(self) -> api.BankSettings:
        given = {name: value for name, value in vars(self).items() if name not in ("given_bank", "router_layers")}
        return api.BankSettings(router_layers=integers(self.router_layers, "--router-layers", _INT32), **given)


@dataclass(frozen=True)
class LocalOptions:
    """What it takes to run a cluster on this machine."""

    model: ModelOptions
    node: NodeOptions
    bank: BankOptions
    data: Annotated[Path | None, flag("Where banks are kept. Default: the user's cache folder.")] = None
    corpus: Annotated[Path | None, flag("A folder or a file that the bank should follow.")] = None
    catalog: Catalog = None

    def catalog_in(self, data: Path) -> Path | str:
        return self.catalog or catalog_file(data)

    def data_folder(self, checkpoint: Checkpoint) -> Path:
        if self.data:
            return self.data.expanduser()
        return default_data(checkpoint, self.corpus, self.node.dtype, self.bank.settings())


@dataclass(frozen=True)
class Target:
    """A server to talk to, or else what to run embedded."""

    local: LocalOptions
    credentials: Credentials
    server: Annotated[
        str | None, flag("A running gateway. Without it, the model runs in this process.", metavar="HOST:PORT")
    ] = None

    @property
    def bank(self) -> str:
        return self.local.bank.bank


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
    filter: Annotated[
        list[str] | None,
        flag(
            "Only documents whose metadata matches: team=ops, 'year>=2020', or JSON. May be repeated.", metavar="TEST"
        ),
    ] = None
    max_rounds: Annotated[int | None, count("The most routing rounds. Default: 8, or 2 if adapted.")] = None
    rerank: Annotated[bool | None, flag("Adapted: rerank the router's candidates word by word (default).")] = None
    allow_partial: Annotated[bool, flag("Go on without the shards that are down.", "--allow-partial")] = False

    def __post_init__(self) -> None:
        self.conditions()  # A slip shows before a model loads.

    def search(self, question: str, bank: str, limit: int) -> api.SearchRequest:
        routing, filter = self.routing(), self.conditions()
        return api.SearchRequest(
            question=question, bank=bank, limit=limit, routing=routing, filter=filter, max_rounds=self.max_rounds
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
        )


@dataclass(frozen=True)
class AskOptions:
    routing: RoutingOptions
    select: Annotated[str | None, flag("Passage numbers to attend to instead of routing, such as 3,17.")] = None
    max_tokens: Annotated[int | None, count("The most tokens to generate. Default: 512.")] = None
    min_relevance: Annotated[
        float | None,
        flag("Adapted: decline unless a passage has this share of the question. Default: 0.1 to 0.25.", min=0, max=1),
    ] = None
    highlight: Annotated[bool | None, flag("Adapted: repeat the best sentence before the question (default).")] = None
    max_injected_tokens: Annotated[int | None, count("The most passage tokens in the prompt. Default: 16384.", 0)] = (
        None
    )
    stop: Annotated[list[str] | None, flag("End the answer before this text. May be repeated.")] = None
    temperature: Annotated[float, flag("0 always takes the most likely token.")] = 0.0
    top_p: Annotated[float | None, flag("Sample from the fewest tokens that hold this much probability.")] = None
    sample_top_k: Annotated[int | None, count("Sample from this many of the most likely tokens.")] = None
    seed: Annotated[int | None, flag("Make sampling repeatable.", min=0, max=2**64 - 1, metavar="N")] = None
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
    concurrency: Annotated[int, count("Questions in flight at once.")] = 16

    def request(self, question: str, bank: str) -> api.AskRequest:
        routing = self.routing.routing()
        routing.MergeFrom(api.Routing(min_relevance=self.min_relevance, highlight=self.highlight))
        if self.select is not None:
            routing.selections.CopyFrom(api.Selections(numbers=integers(self.select, "--select", 2**63 - 1)))
        return api.AskRequest(
            question=question,
            bank=bank,
            routing=routing,
            filter=self.routing.conditions(),
            sampling=api.Sampling(
                temperature=self.temperature, top_p=self.top_p, top_k=self.sample_top_k, seed=self.seed
            ),
            stopping=api.Stopping(max_tokens=self.max_tokens, stop=self.stop),
            system=self.system,
            history=[api.Turn(role=role, text=text) for role, text in zip(cycle(_ROLES), self.turn or ())],
            session=api.Session(id=self.session, ttl_seconds=self.session_seconds),
            priority=self.priority,
            explain=self.explain,
            max_rounds=self.routing.max_rounds,
            max_injected_tokens=self.max_injected_tokens,
        )

    def batch(self, questions: list[str], bank: str) -> api.BatchAskRequest:
        return api.BatchAskRequest(requests=[self.request(q, bank) for q in questions], concurrency=self.concurrency)


def integers(text: str | None, name: str, largest: int) -> list[int]:
    parts = (text or "").replace(",", " ").split()
    if not all(part.isdecimal() and len(part) < 20 and int(part) <= largest for part in parts):
        raise typer.BadParameter("it takes whole numbers with commas between, such as 0,1,2", param_hint=name)
    return [int(part) for part in parts]
