"""`msa serve`, `msa gateway` and `msa migrate`."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

from msa_core.errors import InvalidArgument
from msa_core.rpc.peers import Peers
from msa_server.cli import loading
from msa_server.cli.listening import Listening
from msa_server.cli.options.flags import flag
from msa_server.cli.options.keys import declared_keys
from msa_server.cli.options.reading import FileOptions
from msa_server.cli.options.security import NodeSecret, NodeSecurity
from msa_server.cli.options.shared import BankOptions, Catalog, LocalOptions, ModelOptions, StageLayers, count
from msa_server.files.decoding import text_at
from msa_server.gateway.settings import GatewaySettings
from msa_server.gateway.text.answer_prompt import USUAL_PROMPT, AnswerPrompt
from msa_server.launcher.layout import Layout, Span, catalog_file
from msa_server.progress import open_checkpoint
from msa_server.terminal import say


@dataclass(frozen=True)
class GatewayOptions:
    reindex: Annotated[
        bool, flag("Encode again the banks of another model, instead of refusing to start.", "--reindex")
    ] = False
    cache_system_prompt: Annotated[
        list[Path] | None,
        flag("A file with a system message that requests will use, to keep cached. May be repeated.", metavar="FILE"),
    ] = None
    max_requests: Annotated[int, count("Requests under way at once. More are refused.")] = GatewaySettings.max_requests
    attempts: Annotated[int, count("How many nodes a round is tried on.")] = GatewaySettings.attempts
    stage_seconds: Annotated[float, flag("The longest wait for routing, or for a token.", min=0.001)] = (
        GatewaySettings.stage_seconds
    )
    upload_seconds: Annotated[float, flag("The longest wait for more of an upload.", min=0.001)] = (
        GatewaySettings.upload_seconds
    )
    stream_tokens: Annotated[int, flag("Fewest tokens per streamed event: more cost less CPU.", min=1, max=1024)] = (
        GatewaySettings.stream_tokens
    )
    split_tokens: Annotated[int, count("A shorter prompt stays on one node, if any has both roles.", 0)] = (
        GatewaySettings.split_tokens
    )
    answer_prompt: Annotated[
        Path | None, flag("What wraps a question: text with {passages} and {question}.", metavar="FILE")
    ] = None
    admin_key: Annotated[
        str, flag("Keep an admin key with this secret in the catalog. Prefer MSA_ADMIN_KEY.", show_default=False)
    ] = ""
    keys: Annotated[
        str | None, flag("Keep these keys in the catalog, and delete those that were declared before.", metavar="JSON")
    ] = None
    served_model_name: Annotated[
        list[str] | None, flag("What the OpenAI API calls the model. May be repeated.", metavar="NAME")
    ] = None

    def settings(self, catalog: Path | str, shards: int | None, bank: BankOptions) -> GatewaySettings:
        return GatewaySettings(
            catalog,
            shards,
            other_models=self.reindex,
            system_prompts=tuple(map(_read_prompt, self.cache_system_prompt or ())),
            answer_prompt=AnswerPrompt(_read_prompt(self.answer_prompt)) if self.answer_prompt else USUAL_PROMPT,
            max_requests=self.max_requests,
            attempts=self.attempts,
            stage_seconds=self.stage_seconds,
            stream_tokens=self.stream_tokens,
            split_tokens=self.split_tokens,
            admin_key=self.admin_key.strip(),
            encoders=bank.encoders,
            upload_seconds=self.upload_seconds,
            keys=None if self.keys is None else declared_keys(self.keys),
            served_names=tuple(self.served_model_name or ()),
        )


@dataclass(frozen=True)
class LayoutOptions:
    """Any of these but `devices` gives a process per node."""

    memory: Annotated[int | None, count("Memory shards. This, or any count below, gives a process per node.")] = None
    replicas: Annotated[int | None, count("Replicas of each shard.")] = None
    prefill: Annotated[int | None, count("Prefill nodes.")] = None
    decode: Annotated[int | None, count("Decode nodes.")] = None
    mixed: Annotated[int | None, count("Nodes of both roles, with a decode node's ranks.")] = None
    prefill_tp: Annotated[int | None, count("Processes, each with a device, that share a prefill node's layers.")] = (
        None
    )
    decode_tp: Annotated[int | None, count("The same for a decode node.")] = None
    prefill_pp: Annotated[int | None, count("A prefill node's pipeline stages, each of --prefill-tp processes.")] = None
    decode_pp: Annotated[int | None, count("The same for a decode node.")] = None
    prefill_stage_layers: StageLayers = None
    decode_stage_layers: StageLayers = None
    devices: Annotated[str, flag("Devices to deal to the nodes, such as 0,1 or cuda:0,cuda:1.")] = ""

    def layout(self, kv_transport: str) -> Layout:
        """A transport that is named needs processes to run between."""
        words = self.devices.replace(",", " ").split()
        devices = tuple(f"cuda:{name}" if name.isdecimal() else name for name in words)
        embedded = self == LayoutOptions(devices=self.devices) and kv_transport == "auto"
        if embedded and len(devices) > 1:
            raise InvalidArgument("several --devices need a process per node: add --memory, --prefill or --decode")
        return Layout(
            self.replicas,
            self.prefill,
            self.decode,
            devices,
            embedded,
            prefill_span=Span(self.prefill_tp or 1, self.prefill_pp or 1, self.prefill_stage_layers),
            decode_span=Span(self.decode_tp or 1, self.decode_pp or 1, self.decode_stage_layers),
            mixed=self.mixed or 0,
        )


def serve(
    *,
    listening: Listening,
    nodes: LayoutOptions,
    node_secret: NodeSecret = "",
    options: GatewayOptions,
    local: LocalOptions,
) -> None:
    """Serve a whole cluster on this machine."""
    from msa_server.launcher.local import local_cluster

    listening.telemetry.start("gateway")
    layout = replace(nodes.layout(local.node.kv_transport), flags=listening.telemetry.for_nodes())
    if node_secret.strip():
        layout = replace(layout, secret=node_secret.strip())
    listening.require_free()
    corpus = loading.open_corpora([local.corpus], local.files.reading())[0] if local.corpus else None
    checkpoint, data = local.open(layout.devices[0] if layout.devices else local.node.device)
    say(f"Loading {checkpoint.name}; banks are kept in {data}")
    settings = options.settings(local.catalog_in(data), nodes.memory, local.bank)
    settings = replace(settings, other_models=options.reindex or local.reindexes)
    opening = partial(local_cluster, checkpoint, data, settings, local.node.settings(), layout)
    listening.serve(opening, corpus, local.bank, settings.other_models)


def gateway(
    *,
    nodes: Annotated[str, flag("Each node's HOST:PORT, or dns://NAME:PORT for many, with commas between.")],
    data: Annotated[Path | None, flag("Where the SQLite catalog is kept.")] = None,
    catalog: Catalog = None,
    shards: Annotated[int | None, count("How many shards there are. Default: as in the catalog, or 1.")] = None,
    options: GatewayOptions,
    corpus: Annotated[Path | None, flag("A folder or a file that the bank should follow.")] = None,
    listening: Listening,
    node_security: NodeSecurity,
    model: ModelOptions,
    bank: BankOptions,
    files: FileOptions,
) -> None:
    """Run a gateway for nodes that run elsewhere."""
    from msa_server.gateway.app import Gateway, open_gateway

    listening.telemetry.start("gateway")
    settings = options.settings(_catalog_at(catalog, data), shards, bank)
    listening.require_free()
    documents = loading.open_corpora([corpus], files.reading())[0] if corpus else None
    tls, checkpoint = node_security.open(), model.open(catalog=settings.catalog)

    @contextlib.asynccontextmanager
    async def opening() -> AsyncIterator[Gateway]:
        async with (
            contextlib.aclosing(Peers(tls, node_security.node_secret.strip())) as peers,
            open_gateway(checkpoint, settings, peers, nodes.replace(",", " ").split()) as opened,
        ):
            yield opened

    listening.serve(opening, documents, bank, options.reindex)


def migrate(
    *,
    data: Annotated[Path | None, flag("Where the SQLite catalog is kept.")] = None,
    catalog: Catalog = None,
    shards: Annotated[int | None, count("First make sure that every shard from N up has been drained.")] = None,
    model: Annotated[str | None, flag("First make sure that this is the model that the banks are served by.")] = None,
    revision: Annotated[str | None, flag("Its hub branch, tag or commit.")] = None,
) -> None:
    """Bring a catalog to this release's format, as a gateway does when it starts."""
    from sqlalchemy import Connection

    from msa_core.checkpoint.fingerprint import Fingerprint
    from msa_server.gateway.catalog import schema, topology, twins
    from msa_server.gateway.catalog.database import Database

    fingerprint = Fingerprint.of(open_checkpoint(model, revision)) if model else None

    def check(db: Connection) -> None:
        topology.require_drained(db, shards)
        if fingerprint:
            twins.require_current(db, fingerprint)

    Database(_catalog_at(catalog, data), check).close()
    say(f"The catalog has format {schema.FORMAT_VERSION}")


def _catalog_at(url: str | None, data: Path | None) -> Path | str:
    if location := url or (data and catalog_file(data.expanduser())):
        return location
    raise InvalidArgument("this needs a catalog: give --data for SQLite, or --catalog for PostgreSQL")


def _read_prompt(path: Path) -> str:
    """Without the line break at the file's end, as a shell's $(cat FILE) gives it."""
    text = text_at(path).rstrip("\r\n")
    if not text.strip():
        raise InvalidArgument(f"the prompt in {path} is empty")
    return text
