"""Loads a corpus into a bank, and says what became of it."""

from pathlib import Path
from typing import TYPE_CHECKING

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api
from msa_core.tasks import stream_of
from msa_server.cli.options import BankOptions
from msa_server.cli.output import plural, say
from msa_server.cli.progress import watching
from msa_server.client import put_requests
from msa_server.files.corpus import TEXT_SUFFIXES, Corpus, read_corpus
from msa_server.services import Api

if TYPE_CHECKING:
    from msa_server.gateway.service import Gateway

_EXAMPLES = 3


def read(path: Path) -> Corpus:
    corpus = read_corpus(path)
    if corpus.skipped and not corpus.documents and path.is_dir():
        raise InvalidArgument(f"{path} holds no text; a folder's {' '.join(TEXT_SUFFIXES)} files are read")
    for reason in corpus.unreadable.values():
        say(f"warning: {reason}")
    if corpus.skipped:
        say(f"Skipped {plural(len(corpus.skipped), 'file')}, empty or not text or Markdown: {examples(corpus.skipped)}")
    return corpus


async def put(gateway: Api, corpora: list[Corpus], options: BankOptions) -> api.PutDocumentsResponse:
    documents = (document for corpus in corpora for document in corpus.documents)
    async with watching(gateway, options.bank):
        outcome = await gateway.put_documents(stream_of(put_requests(options.bank, documents, options.settings())))
    await _warn_of_failures(gateway, options.bank)
    return outcome


async def preload(gateway: "Gateway", corpus: Corpus, options: BankOptions) -> None:
    requests = stream_of(put_requests(options.bank, corpus.documents, options.settings()))
    async with watching(gateway, options.bank):
        # An empty corpus is more likely a missing mount than a wish to delete everything.
        outcome = await gateway.preload(requests, corpus.source, lambda id: bool(corpus.documents) and corpus.lacks(id))
    if outcome.added or outcome.replaced:
        say(summary(outcome))
    if outcome.conflicts:
        say(f"warning: {conflicts(outcome)}")
    await _warn_of_failures(gateway, options.bank)


def summary(outcome: api.PutDocumentsResponse) -> str:
    return f"{plural(outcome.added, 'document')} added, {outcome.replaced:,} replaced, {outcome.unchanged:,} unchanged"


def conflicts(outcome: api.PutDocumentsResponse) -> str:
    ids, holder = ([conflict.id for conflict in outcome.conflicts], outcome.conflicts[0].held_by or "another source")
    return (
        f"{plural(len(ids), 'document')} not stored, because {holder} already holds the id: {examples(ids)}; "
        "remove those first, or use other ids or another bank"
    )


def examples(names: list[str]) -> str:
    return ", ".join(map(quoted, names[:_EXAMPLES])) + (", …" if len(names) > _EXAMPLES else "")


async def bank_status(gateway: Api, name: str) -> api.BankStatus:
    banks = (await gateway.status(api.StatusRequest())).banks
    return next((bank for bank in banks if bank.name == name), api.BankStatus())


async def _warn_of_failures(gateway: Api, bank: str) -> None:
    if failed := (await bank_status(gateway, bank)).failed_passages:
        say(f"warning: {plural(failed, 'passage')} couldn't be encoded and won't be found; the server's log says why")
