"""`msa add`, `msa get`, `msa rm` and `msa ls`."""

from contextlib import aclosing
from pathlib import Path
from typing import Annotated

import typer

from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_server.cli import loading
from msa_server.cli.options.conditions import Conditions, parse_conditions
from msa_server.cli.options.flags import flag
from msa_server.cli.options.reading import AddingOptions
from msa_server.cli.options.shared import Json, Target
from msa_server.cli.output.formats import document_json, excerpt, plural, print_json
from msa_server.cli.target import open_target
from msa_server.client import sourcing
from msa_server.files.opening import STDIN
from msa_server.messages import fields
from msa_server.terminal import safe


async def add(
    *,
    paths: Annotated[list[Path], typer.Argument(help="Folders and files, or - for standard input.")],
    sync: Annotated[bool, flag("Also delete documents that came from these paths and are gone.", "--sync")] = False,
    dry_run: Annotated[bool, flag("Say what would change, and change nothing.", "--dry-run")] = False,
    force: Annotated[bool, flag("Let --sync delete more than half of a path's documents.", "--force")] = False,
    replace: Annotated[bool, flag("Replace documents whose ids another source holds.", "--replace")] = False,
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
    *, ids: Annotated[list[str], typer.Argument(help="As `msa ls` shows them.")], as_json: Json = False, target: Target
) -> None:
    """Remove documents from a bank. Without --server they are also erased before it returns."""
    async with open_target(target) as gateway:
        outcome = await gateway.delete_documents(api.DeleteDocumentsRequest(bank=target.bank, ids=ids))
    if as_json:
        print_json(fields(outcome))
    else:
        print(f"{plural(outcome.deleted, 'document')} removed")


async def list_documents(*, filter: Conditions = None, as_json: Json = False, target: Target) -> None:
    """List a bank's documents."""
    request = api.ListDocumentsRequest(bank=target.bank, filter=parse_conditions(filter or ()))
    async with open_target(target) as gateway, aclosing(gateway.list_documents(request)) as pages:
        async for page in pages:
            for document in page.documents:
                if as_json:
                    print_json(document_json(document))
                else:
                    print(f"{excerpt(document.id, 1024)}\t{excerpt(document.text, 70)}")
