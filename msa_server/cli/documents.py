"""`msa add`, `msa get`, `msa rm` and `msa ls`."""

from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_server.cli import loading, syncing
from msa_server.cli.commands import flag
from msa_server.cli.conditions import parse_assignments
from msa_server.cli.options import Json, Target
from msa_server.cli.output import document_json, excerpt, plural, print_json
from msa_server.cli.target import open_target
from msa_server.files.corpus import Reading
from msa_server.files.opening import STDIN
from msa_server.messages import fields
from msa_server.terminal import safe


@dataclass(frozen=True)
class ReadingOptions:
    text_column: Annotated[str, flag("The column or key that holds the text.")] = Reading.text
    id_column: Annotated[str, flag("The column or key that holds the id. Without one, rows are numbered.")] = Reading.id
    title_column: Annotated[str, flag("The column or key that holds the title.")] = Reading.title
    format: Annotated[str | None, flag("A file's kind, such as csv, where its name doesn't tell.")] = None
    metadata_column: Annotated[
        list[str] | None, flag("A column or key to keep as metadata. May be repeated.", metavar="NAME")
    ] = None
    metadata: Annotated[
        list[str] | None, flag("Metadata for every document. May be repeated.", metavar="KEY=VALUE")
    ] = None

    def reading(self) -> Reading:
        kind = self.format and f".{self.format.lower().removeprefix('.')}"
        labels = (tuple(self.metadata_column or ()), parse_assignments(self.metadata or ()))
        return Reading(self.id_column, self.text_column, self.title_column, kind, *labels)


async def add(
    *,
    paths: Annotated[list[Path], typer.Argument(help="Folders and files, or - for standard input.")],
    sync: Annotated[bool, flag("Also delete documents that came from these paths and are gone.", "--sync")] = False,
    dry_run: Annotated[bool, flag("Say what would change, and change nothing.", "--dry-run")] = False,
    force: Annotated[bool, flag("Let --sync delete more than half of a path's documents.", "--force")] = False,
    as_json: Json = False,
    reading: ReadingOptions,
    target: Target,
) -> None:
    """Add documents to a bank, or replace them. Returns once questions can find them.

    It reads text, Markdown, HTML, PDF, DOCX, CSV, TSV, JSON, JSON Lines, Parquet and .pkl, gzipped or not.
    """
    if sync and STDIN in paths:
        raise InvalidArgument("--sync follows a folder or a file, and can't follow standard input")
    if dry_run and target.local.corpus:
        raise InvalidArgument("--corpus changes the bank, so it can't go with --dry-run")
    corpora = loading.open_corpora(paths, reading.reading())
    async with open_target(target) as gateway:
        held = [(corpus, await syncing.ids_from(gateway, target.bank, corpus)) for corpus in corpora if sync]
        outcome = await loading.put(gateway, corpora, target.local.bank, dry_run)
        missing = (id for corpus, ids in held for id in syncing.gone(corpus, ids, force or dry_run))
        # A document may have moved from one of the paths to another.
        deleted = [id for id in dict.fromkeys(missing) if not any(id in corpus for corpus in corpora)]
        if not dry_run:
            await syncing.delete(gateway, target.bank, deleted)
    if as_json:
        print_json(fields(outcome) | {"deleted": deleted, "dry_run": dry_run})
    else:
        for id in deleted if dry_run else ():
            print(f"would delete {excerpt(id, 1024)}")
        deletions = f", {len(deleted):,} deleted" if sync else ""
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
    """Remove documents from a bank. Returns once no question can find them."""
    async with open_target(target) as gateway:
        outcome = await gateway.delete_documents(api.DeleteDocumentsRequest(bank=target.bank, ids=ids))
    if as_json:
        print_json(fields(outcome))
    else:
        print(f"{plural(outcome.deleted, 'document')} removed")


async def list_documents(*, as_json: Json = False, target: Target) -> None:
    """List a bank's documents."""
    request = api.ListDocumentsRequest(bank=target.bank)
    async with open_target(target) as gateway, aclosing(gateway.list_documents(request)) as pages:
        async for page in pages:
            for document in page.documents:
                if as_json:
                    print_json(document_json(document))
                else:
                    print(f"{excerpt(document.id, 1024)}\t{excerpt(document.text, 70)}")
