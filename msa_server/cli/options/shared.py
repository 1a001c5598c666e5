"""The groups of flags that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from msa_core.checkpoint import Checkpoint
from msa_core.proto import api
from msa_core.settings import NodeSettings
from msa_server.cli.options.flags import flag
from msa_server.cli.options.reading import FileOptions
from msa_server.cli.options.security import Credentials
from msa_server.gateway.catalog.bank_settings import DEFAULT_ENCODERS
from msa_server.launcher.data_folder import default_data
from msa_server.launcher.defaults import CUDA_MODEL, default_model, stored_model
from msa_server.launcher.layout import catalog_file
from msa_server.progress import open_checkpoint
from msa_server.services import DEFAULT_BANK

_INT32 = 2**31 - 1

Json = Annotated[bool, flag("Print JSON, and nothing else, on standard output.", "--json")]
Host = Annotated[str, flag("The address to listen on.")]
Background = Annotated[bool, flag("With --server: return at once, and let it carry on.", "--background")]
Catalog = Annotated[str | None, flag("A PostgreSQL catalog, in place of SQLite in the data folder.", metavar="URL")]
DrainSeconds = Annotated[float, flag("How long running calls get after SIGTERM.", min=0)]
StageLayers = Annotated[
    str | None, flag("The layers of each pipeline stage, such as 16,20. Default: even.", metavar="N,N")
]
Port = Annotated[int, flag("The gRPC port; 0 picks a free one.")]


def count(help: str, least: int = 1) -> object:
    return flag(help, min=least, max=_INT32, metavar="N")


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[
        str | None,
        flag(f"A hub name or a folder. Default: that of the stored banks; else {CUDA_MODEL} with CUDA, or a SmolLM2."),
    ] = None
    revision: Annotated[str | None, flag("The hub branch, tag or commit.")] = None

    def open(self, device: str = "auto", catalog: Path | str | None = None) -> Checkpoint:
        return open_checkpoint(
            self.model or (catalog and stored_model(catalog)) or default_model(device), self.revision
        )


@dataclass(frozen=True)
class NodeOptions:
    device: Annotated[str, flag("auto, cpu, cuda or cuda:N.")] = NodeSettings.device
    dtype: Annotated[str, flag("auto, float32, bfloat16 or float16.")] = NodeSettings.dtype
    weights: Annotated[str, flag("auto, full, or on a CPU int8 or int4. With --dtype, auto is full.")] = (
        NodeSettings.weights
    )
    attention: Annotated[str, flag("auto, torch, triton or flash.")] = NodeSettings.attention
    block_size: Annotated[int | None, count("Tokens per KV block. Default: 16, or 256 with flash-attn.")] = None
    kv_tokens: Annotated[int | None, count("Tokens in each node's KV pool. Default: from the memory.")] = None
    kv_utilization: Annotated[
        float | None, flag("The share of free memory for KV. Default: 0.8 on a GPU, 0.15 on a CPU.", min=0.001, max=1)
    ] = None
    kv_watermark: Annotated[float, flag("The share of a pool that new requests leave free.", min=0, max=1)] = (
        NodeSettings.kv_watermark
    )
    kv_dtype: Annotated[str, flag("auto or int8: KV in the pools and between them.")] = NodeSettings.kv_dtype
    swap_tokens: Annotated[int | None, count("Host memory for preempted requests; 0 computes them again.", 0)] = None
    prefix_cache: Annotated[bool, flag("Keep KV for prompts that open alike.")] = NodeSettings.prefix_cache
    shared_cache: Annotated[
        str | None, flag("Valkey, Redis or a folder, where prefill nodes share and keep KV.", metavar="URL|FOLDER")
    ] = None
    shared_cache_gb: Annotated[float, flag("The most that such a folder holds.", min=0.000001, max=1e9)] = (
        NodeSettings.shared_cache_gb
    )
    kv_transport: Annotated[str, flag("How KV travels: auto, shared, nixl or grpc.")] = NodeSettings.kv_transport
    transfer_seconds: Annotated[float, flag("The longest that computed KV may take to arrive.", min=0.001)] = (
        NodeSettings.transfer_seconds
    )
    stripe_kv: Annotated[bool, flag("A layer's ranks share KV by slots, and each has --kv-tokens of them.")] = (
        NodeSettings.stripe_kv
    )
    step_tokens: Annotated[int | None, count("Tokens per forward pass. Default: 512 on a CPU, 8192 on a GPU.")] = None
    max_num_seqs: Annotated[int, count("The most requests in a node's batch.")] = NodeSettings.max_num_seqs
    cuda_graphs: Annotated[bool, flag("Replay decode steps on a GPU as CUDA graphs.")] = NodeSettings.cuda_graphs
    scheduling: Annotated[str, flag("fcfs, prefill-first or priority.")] = NodeSettings.scheduling
    speculation: Annotated[bool, flag("Guess tokens from the prompt, and check them.")] = NodeSettings.speculation
    draft_model: Annotated[
        str | None, flag("A smaller model with the same tokenizer, to guess tokens with.", metavar="MODEL")
    ] = None
    adapters: Annotated[
        str | None, flag("LoRA adapters in PEFT's format, with commas between.", metavar="NAME=FOLDER")
    ] = None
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
    memory_budget: Annotated[
        int | None,
        flag("Host memory that a process sizes its pools within. Default: what is free.", min=1, metavar="BYTES"),
    ] = None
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
    encoder: Annotated[str | None, flag("New adapted banks: the sentence encoder, or none.", metavar="MODEL")] = None
    reranker: Annotated[str | None, flag("New adapted banks: the cross-encoder, or none.", metavar="MODEL")] = None
    english_reranker: Annotated[
        str | None, flag("New adapted banks: the one that takes its place for English, or none.", metavar="MODEL")
    ] = None

    @property
    def bank(self) -> str:
        return self.given_bank or DEFAULT_BANK

    @property
    def encoders(self) -> dict[str, str]:
        """By setting, the models that were named. A server also gives them to the banks that its callers create."""
        return {setting: name for setting in DEFAULT_ENCODERS if (name := getattr(self, setting)) is not None}

    def settings(self) -> api.BankSettings:
        return api.BankSettings(**{name: value for name, value in vars(self).items() if name != "given_bank"})


@dataclass(frozen=True)
class LocalOptions:
    """What it takes to run a cluster on this machine."""

    model: ModelOptions
    node: NodeOptions
    bank: BankOptions
    files: FileOptions
    data: Annotated[Path | None, flag("Where banks and keys are kept. Default: in the user's data folder.")] = None
    corpus: Annotated[Path | None, flag("A folder or a file that the bank should follow.")] = None
    catalog: Catalog = None

    @property
    def reindexes(self) -> bool:
        """A corpus's default data folder follows the flags: another model or other settings encode it again."""
        return bool(self.corpus and not self.data and not self.catalog)

    def catalog_in(self, data: Path) -> Path | str:
        return self.catalog or catalog_file(data)

    def open(self, device: str) -> tuple[Checkpoint, Path]:
        """The model, and the data folder."""
        named = self.model.open(device) if self.model.model else None
        data = self.data.expanduser() if self.data else default_data(named, self.corpus)
        return named or self.model.open(device, self.catalog_in(data)), data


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


def integers(text: str | None, name: str, largest: int) -> list[int]:
    parts = (text or "").replace(",", " ").split()
    if not all(part.isdecimal() and len(part) < 20 and int(part) <= largest for part in parts):
        raise typer.BadParameter("it takes whole numbers with commas between, such as 0,1,2", param_hint=name)
    return [int(part) for part in parts]
