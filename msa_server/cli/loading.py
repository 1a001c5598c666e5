"""Loads corpora into a bank, and says what became of them."""

from collections.abc import Awaitable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from msa_core.errors import InvalidArgument, MsaError
from msa_core.proto import api
from msa_server.cli.options.shared import BankOptions
from msa_server.cli.output.formats import plural
from msa_server.client import sourcing
from msa_server.client.sourcing import Loaded
from msa_server.files.corpus import Corpus, examples, require_documents
from msa_server.files.reading import Reading
from msa_server.progress import watching
from msa_server.services import Api
from msa_server.terminal import say

if TYPE_CHECKING:
    from msa_server.gateway.app import Gateway

_PROBLEMS_SHOWN = 20


def open_corpora(paths: Iterable[Path], reading: Reading | None = None) -> list[Corpus]:
    """Fails, before any model loads, if there are files and none gives a document."""
    corpora = [Corpus(path, reading) for path in paths]
    try:
        require_documents(corpora)
    except MsaError:
        for problem in [problem for corpus in corpora for problem in corpus.problems][1:_PROBLEMS_SHOWN]:
            say(f"warning: {problem}")
        raise
    return corpora


async def put(gateway: Api, corpora: list[Corpus], options: BankOptions) -> api.PutDocumentsResponse:
    """For a command that doesn't report on the documents itself."""
    loaded = await load(gateway, corpora, options, sourcing.add(gateway, head_of(options), corpora))
    _report_deletions(loaded)
    return loaded.outcome


async def load(gateway: Api, corpora: list[Corpus], options: BankOptions, loading: Awaitable[Loaded]) -> Loaded:
    """Shows the progress of `loading`, and then what it couldn't read."""
    async with watching(gateway, options.bank):
        loaded = await loading
    await _warn(gateway, corpora, options.bank)
    return loaded


async def preload(gateway: "Gateway", corpus: Corpus, options: BankOptions) -> None:
    loaded = await load(gateway, [corpus], options, sourcing.follow(gateway, head_of(options), corpus))
    outcome = loaded.outcome
    if outcome.added or outcome.replaced:
        say(summary(outcome))
    _report_deletions(loaded)
    if outcome.conflicts:
        say(f"warning: {_conflicts(outcome)}")
    if loaded.withheld:
        say(
            f"warning: {loaded.withheld}; they stay in the bank, and `msa add --sync --force` on that path deletes them"
        )


def head_of(options: BankOptions, dry_run: bool = False) -> api.PutDocumentsRequest:
    return api.PutDocumentsRequest(bank=options.bank, settings=options.settings(), dry_run=dry_run)


def require_complete(corpora: list[Corpus], outcome: api.PutDocumentsResponse) -> None:
    """Raises if any input was left out."""
    if outcome.conflicts:
        raise InvalidArgument(_conflicts(outcome))
    if count := sum(len(corpus.problems) for corpus in corpora):
        raise InvalidArgument(f"{plural(count, 'input')} couldn't be read, as the warnings say; the rest was read")


def summary(outcome: api.PutDocumentsResponse) -> str:
    return f"{plural(outcome.added, 'document')} added, {outcome.replaced:,} replaced, {outcome.unchanged:,} unchanged"


async def bank_status(gateway: Api, name: str) -> api.BankStatus:
    banks = (await gateway.list_banks(api.ListBanksRequest())).banks
    return next((bank for bank in banks if bank.name == name), api.BankStatus())


def _report_deletions(loaded: Loaded) -> None:
    if loaded.deleted:
        say(f"{plural(len(loaded.deleted), 'document')} deleted, gone from the source: {examples(loaded.deleted)}")


def _conflicts(outcome: api.PutDocumentsResponse) -> str:
    ids, holder = [conflict.id for conflict in outcome.conflicts], outcome.conflicts[0].held_by or "another source"
    return (
        f"{plural(len(ids), 'document')} not stored, because {holder} already holds the id: {examples(ids)}; "
        "`msa add --replace` takes their place, or use other ids or another bank"
    )


def _say_some(warnings: list[str]) -> None:
    for warning in warnings[:_PROBLEMS_SHOWN]:
        say(f"warning: {warning}")
    if len(warnings) > _PROBLEMS_SHOWN:
        say(f"warning: and {len(warnings) - _PROBLEMS_SHOWN:,} more")


async def _warn(gateway: Api, corpora: list[Corpus], bank: str) -> None:
    _say_some([str(problem) for corpus in corpora for problem in corpus.problems])
    _say_some([notice for corpus in corpora for notice in corpus.notices])
    if skipped := [name for corpus in corpora for name in corpus.skipped]:
        say(f"Skipped {plural(len(skipped), 'file')}, empty or of other kinds: {examples(skipped)}")
    status = await bank_status(gateway, bank)
    if failed := status.failed_passages:
        say(f"warning: {plural(failed, 'passage')} couldn't be encoded and won't be found; the server's log says why")
