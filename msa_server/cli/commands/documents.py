"""`msa add`, `msa get`, `msa rm` and `msa ls`."""

import os
from contextlib import aclosing
from pathlib import Path
from typing import Annotated

import typer

from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_server.cli import loading
from msa_server.cli.options.amounts import Ttl, ttl_seconds
from msa_server.cli.options.conditions import Conditions, parse_conditions
from msa_server.cli.options.flags import flag
from msa_server.cli.options.reading import AddingOptions
from msa_server.cli.options.shared import Json, Target
from msa_server.cli.output.formats import document_json, excerpt, plural, print_json
from msa_server.cli.target import open_target
from msa_server.client import sourcing
from msa_server.files.opening import STDIN
from msa_server.gateway.text.memories import OWNER
from msa_server.messages import fields
from msa_server.metadata import struct_of
from msa_server.terminal import safe


async def add(
    *,
    paths: Annotated[list[Path], typer.Argument(help="Folders and files, or - for standard input.")],
    sync: Annotated[bool, flag("Also delete documents that came from these paths and are gone.", "--sync")] = False,
    dry_run: Annotated[bool, flag("Say what would change, and change nothing.", "--dry-run")] = False,
    force: Annotated[bool, flag("Let --sync delete more than half of a path's documents.", "--force")] = False,
    replace: Annotated[bool, flag("Replace documents whose ids another source holds.", "--replace")] = False,
    ttl: Ttl = None,
    as_json: Json = False,
    adding: AddingOptions,
    target: Target,
) -> None:
    """Add documents to a bank, or replace them. Returns once questions can find them.

    It reads text and source code, HTML, PDF, Office and OpenDocument files, RTF, EPUB, e-mail, CSV, JSON and Parquet.
    """
    if sync and STDIN in paths:
        raise InvalidArgument("--sync follows a folder or a file, and can't follow standard input")
    if dry_run and target.local.corpus:
        raise InvalidArgument("--corpus changes the bank, so it can't go with --dry-run")
    corpora = loading.open_corpora(paths, adding.reading(target.local.files))
    head = loading.head_of(target.local.bank, dry_run)
    if ttl:
        head.ttl_seconds = ttl_seconds(ttl)
    async with open_target(target) as gateway:
        if sync:
            work = sourcing.sync(gateway, head, corpora, replace, force or dry_run)
        else:
            work = sourcing.add(gateway, head, corpora, replace)
        loaded = await loading.load(gateway, corpora, target.local.bank, work)
    if loaded.withheld:
        raise InvalidArgument(f"{loaded.withheld}; nothing was deleted, and --force would delete them")
    outcome, deleted = loaded.outcome, loaded.deleted
    if as_json:
        print_json(fields(outcome) | {"deleted": deleted, "dry_run": dry_run, "notices": loaded.added(corpora).notices})
    else:
        for id in deleted if dry_run else ():
            print(f"would delete {excerpt(id, 1024)}")
        deletions = f", {len(deleted):,} deleted" if sync or deleted else ""
        print(f"{'Dry run: ' if dry_run else ''}{loading.summary(outcome)}{deletions}")
    loading.require_complete(corpora, outcome)


async def get(
    *, id: Annotated[str, typer.Argument(help="As `msa ls` shows it.")], as_json: Json = False, target: Target
) -> None:
    """Print a document's text. With --json, also its title, metadata, source and passage numbers."""
    async with open_target(target) as gateway:
        found = await gateway.get_document(api.GetDocumentRequest(bank=target.bank, id=id))
    if as_json:
        print_json(document_json(found.document) | {"source": found.document.source, "numbers": list(found.numbers)})
    else:
        print(safe(found.document.text.replace("\r\n", "\n")).removesuffix("\n"))


async def remove(
    *,
    ids: Annotated[list[str] | None, typer.Argument(help="As `msa ls` shows them.")] = None,
    filter: Conditions = None,
    as_json: Json = False,
    target: Target,
) -> None:
    """Remove documents from a bank, by their ids or by --filter. Without --server they are also erased at once."""
    # So that a variable that was meant for searches deletes nothing.
    if filter and os.environ.get("MSA_FILTER"):
        if not ids:
            raise InvalidArgument("MSA_FILTER is set; unset it, and give `msa rm` its --filter on the command line")
        filter = None
    if bool(ids) == bool(filter):
        raise InvalidArgument("give either ids or --filter")
    request = api.DeleteDocumentsRequest(bank=target.bank, ids=ids, filter=parse_conditions(filter) if filter else None)
    await _delete(request, as_json, target)


async def remember(
    *,
    text: Annotated[list[str], typer.Argument(help="One or more notes, each in quotes.")],
    user: Annotated[str, flag("Only requests with the same --user recall them. Default: all do.")] = "",
    ttl: Ttl = None,
    as_json: Json = False,
    target: Target,
) -> None:
    """Keep notes as memories, with their time, and print their ids."""
    keeping = api.Keeping(ttl_seconds=ttl_seconds(ttl) if ttl else None)
    request = api.RememberRequest(bank=target.bank, user=user, turns=[{"text": each} for each in text], keeping=keeping)
    async with open_target(target) as gateway:
        kept = await gateway.remember(request)
    if as_json:
        print_json(fields(kept))
    else:
        print("\n".join(kept.ids))


async def forget(
    *, user: Annotated[str, typer.Argument(help="As given to --user.")], as_json: Json = False, target: Target
) -> None:
    """Remove all of a user's memories."""
    await _delete(api.DeleteDocumentsRequest(bank=target.bank, filter=struct_of({OWNER: user})), as_json, target)


async def _delete(request: api.DeleteDocumentsRequest, as_json: bool, target: Target) -> None:
    async with open_target(target) as gateway:
        outcome = await gateway.delete_documents(request)
    if as_json:
        print_json(fields(outcome))
    else:
        print(f"{plural(outcome.deleted, 'document')} removed")


async def list_documents(
    *,
    filter: Conditions = None,
    match: Annotated[str, flag("Only documents whose id or title holds this.", metavar="TEXT")] = "",
    as_json: Json = False,
    target: Target,
) -> None:
    """List a bank's documents."""
    request = api.ListDocumentsRequest(bank=target.bank, filter=parse_conditions(filter or ()), match=match)
    async with open_target(target) as gateway, aclosing(gateway.list_documents(request)) as pages:
        async for page in pages:
            for document in page.documents:
                if as_json:
                    print_json(document_json(document))
                else:
                    print(f"{excerpt(document.id, 1024)}\t{excerpt(document.text, 70)}")
