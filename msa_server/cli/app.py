"""Assembles the commands, and turns every failure into one line and an exit status."""

import gc
import io
import os
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated, Any

import typer

from msa_core.errors import MsaError, describe
from msa_core.runtime.spinning import BRIEF_SPINNING
from msa_core.telemetry import logs
from msa_server.cli.commands import (
    ask,
    backups,
    banks,
    bench,
    caches,
    chat,
    doctor,
    documents,
    evaluate,
    keys,
    kubernetes,
    mcp,
    models,
    node,
    plan,
    profile,
    serve,
    shards,
    snapshots,
    status,
    upkeep,
)
from msa_server.cli.options.flags import command
from msa_server.terminal import say

_INTERRUPTED = 130
# At the default of 700, the collector walks all of torch's modules many times while they load.
_GC_THRESHOLD = 50_000

_COMMANDS: dict[str, Callable[..., Any]] = {
    "ask": ask.ask,
    "chat": chat.chat,
    "search": ask.search,
    "serve": serve.serve,
    "add": documents.add,
    "get": documents.get,
    "rm": documents.remove,
    "ls": documents.list_documents,
    "remember": documents.remember,
    "forget": documents.forget,
    "mcp": mcp.mcp,
    "status": status.status,
    "usage": keys.usage,
    "profile": profile.profile,
    "plan": plan.plan,
    "doctor": doctor.doctor,
    "eval": evaluate.evaluate,
    "bench": bench.bench,
    "bench-report": bench.bench_report,
    "bench-compare": bench.bench_compare,
    "compact": upkeep.compact,
    "reindex": upkeep.reindex,
    "snapshot": snapshots.snapshot,
    "backup": backups.backup,
    "restore": snapshots.restore,
    "gateway": serve.gateway,
    "migrate": serve.migrate,
    "make-secrets": kubernetes.make_secrets,
}
_GROUPS: dict[str, tuple[str, list[Callable[..., Any]]]] = {
    "bank": ("Create, list and delete banks.", [banks.create, banks.ls, banks.rm]),
    "shard": ("List, add and drain shards.", [shards.ls, shards.add, shards.drain]),
    "cache": ("Inspect and empty the KV caches.", [caches.stats, caches.reset, caches.evict]),
    "key": ("Make, change and delete API keys.", [keys.create, keys.ls, keys.update, keys.rotate, keys.rm]),
    "model": (
        "Change the model while serving.",
        [models.ls, models.add, models.shift, models.rollback, models.retire, models.cancel],
    ),
    "node": ("Run one node of a cluster.", [node.memory, node.prefill, node.decode, node.mixed]),
}


def _version(wanted: bool) -> None:
    if wanted:
        print(f"msa-server {metadata.version('msa-server')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Answer questions from a bank of documents with Memory Sparse Attention.

    Start with: msa ask --corpus FOLDER "your question"
    """


def build(only: str = "") -> Any:
    """Typer takes a tenth of a second over all the commands' flags, so a run builds `only` the one that it names."""
    app = typer.Typer(add_completion=False, rich_markup_mode=None, callback=_root)
    names = [*_COMMANDS, *_GROUPS]
    for name in [only] if only in names else names:
        if name in _COMMANDS:
            app.command(name)(command(_COMMANDS[name]))
        else:
            help, members = _GROUPS[name]
            group = typer.Typer(help=help)
            for member in members:
                group.command()(command(member))
            app.add_typer(group, name=name)
    root = typer.main.get_command(app)
    _bind_variables(root)
    return root


def _bind_variables(group: Any) -> None:
    """Makes every flag of every command an MSA_* variable too."""
    for child in getattr(group, "commands", {}).values():
        _bind_variables(child)
        for parameter in child.params:
            if parameter.opts[0].startswith("--"):
                parameter.envvar = "MSA_" + parameter.opts[0][2:].replace("-", "_").upper()


def main() -> None:
    gc.set_threshold(_GC_THRESHOLD)
    for name, value in (BRIEF_SPINNING | {"GRPC_VERBOSITY": "NONE", "TRANSFORMERS_VERBOSITY": "error"}).items():
        os.environ.setdefault(name, value)
    logs.configure()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For terminals that lack a document's characters.
    arguments = sys.argv[1:] or ["--help"]
    try:
        code = build(arguments[0]).main(arguments, prog_name="msa", standalone_mode=False)
        sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        code = _INTERRUPTED
    except BrokenPipeError:
        os._exit(141)
    except typer.TyperException as error:
        say(f"error: {' '.join(error.format_message().split())}")
        code = error.exit_code
    except (MsaError, OSError) as error:
        say(f"error: {describe(error)}")
        code = 1
    if code == _INTERRUPTED:
        os._exit(code)  # Without waiting for a download or a forward pass on another thread.
    if "triton" not in sys.modules:  # Its bindings report each object that is left as a leak.
        gc.freeze()  # Or the interpreter would collect them all before it exits.
    sys.exit(code or 0)
