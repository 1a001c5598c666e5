"""`msa add`, `msa rm` and `msa ls`."""

from contextlib import aclosing
from pathlib import Path
from typing import Annotated

import typer

from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_server.cli import loading
from msa_server.cli.options import Json, Target
from msa_server.cli.output import document_json, excerpt, fields, plural, print_json
from msa_server.cli.target import open_target


async def add(
    *,
    paths: Annotated[list[Path], typer.Argument(help="Folders, text or Markdown files, JSON or JSON Lines.")],
    as_json: Json = False,
    target: Target,
) -> None:
    """Add documents to a bank, or replace them. Returns once questions can find them."""
    corpora = [loading.read(path) for path in paths]
    async with open_target(target) as gateway:
        outcome = await loading.put(gateway, corpora, target.local.bank)
    if as_json:
        print_json(fields(outcome))
    else:
        print(loading.summary(outcome))
    if outcome.conflicts:
        raise InvalidArgument(loading.conflicts(outcome))
    if unreadable := [id for corpus in corpora for id in corpus.unreadable]:
        raise InvalidArgument(f"{plural(len(unreadable), 'file')} couldn't be read: {loading.examples(unreadable)}")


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
