"""Makes a bank hold what some folders and files hold: puts their documents, and deletes those that they have lost."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from msa_core.errors import NotFound
from msa_core.proto import api
from msa_server import limits
from msa_server.client.results import Added, result_of
from msa_server.client.row_ids import keep_rows_apart
from msa_server.client.uploading import documents_of, streamed
from msa_server.files.corpus import Corpus, examples, require_documents
from msa_server.files.tracking import Held, Tracker, has_vanished
from msa_server.services import Api

if TYPE_CHECKING:
    from msa_server.gateway.app import Gateway

Put: TypeAlias = Callable[[AsyncIterator[api.PutDocumentsRequest]], Awaitable[api.PutDocumentsResponse]]

_IDS_PER_CALL = 5000


@dataclass(frozen=True)
class Loaded:
    outcome: api.PutDocumentsResponse
    deleted: list[str] = field(default_factory=list)
    # Set if documents that are gone were kept. Losing most of a source is more often an accident than a wish.
    withheld: str = ""

    def added(self, corpora: Sequence[Corpus]) -> Added:
        problems = [str(problem) for corpus in corpora for problem in corpus.problems]
        skipped = [name for corpus in corpora for name in (*corpus.skipped, *corpus.passed_over)]
        notices = [notice for corpus in corpora for notice in corpus.notices]
        return result_of(Added, self.outcome, problems=problems, skipped=skipped, deleted=self.deleted, notices=notices)


async def add(gateway: Api, head: api.PutDocumentsRequest, corpora: Sequence[Corpus], replace: bool = False) -> Loaded:
    """It deletes only the rows that a table no longer has. With `replace`, ids that other sources hold are taken."""
    await asyncio.to_thread(require_documents, corpora)
    if not replace:
        await keep_rows_apart(gateway, head.bank, corpora)
    outcome = await gateway.put_documents(streamed(head, _documents(corpora, (), replace)))
    tables = sorted(table for corpus in corpora for table in corpus.tables)
    rows = []
    for start in range(0, len(tables), limits.LISTED_FILES):
        rows += await _held(gateway, head.bank, tables[start : start + limits.LISTED_FILES])
    return Loaded(outcome, await _delete(gateway, head, corpora, (row.id for row in rows)))


async def sync(
    gateway: Api, head: api.PutDocumentsRequest, corpora: Sequence[Corpus], replace: bool, force: bool
) -> Loaded:
    """Also deletes what has gone from them, unless without `force` that is more than half of one."""
    outcome, trackers = await _track(gateway, gateway.put_documents, head, corpora, (), replace)
    ids = []
    for tracker in trackers:
        renamed, dropped, missing = tracker.gone()
        if not force and (withheld := _too_many(tracker, dropped + missing)):
            return Loaded(outcome, withheld=withheld)
        ids += renamed + dropped + missing
    return Loaded(outcome, await _delete(gateway, head, corpora, ids))


async def follow(gateway: "Gateway", head: api.PutDocumentsRequest, corpus: Corpus) -> Loaded:
    """As `sync`, for a --corpus. A table's rows go however many they are, as with `add`."""
    earlier = await gateway.corpus_sources(head.bank)
    outcome, [tracker] = await _track(gateway, gateway.put_corpus, head, [corpus], earlier, replace=False)
    renamed, dropped, missing = tracker.gone()
    withheld = _too_many(tracker, missing)
    deleted = await _delete(gateway, head, [corpus], renamed + dropped + ([] if withheld else missing))
    return Loaded(outcome, deleted, withheld)


async def _track(
    gateway: Api,
    put: Put,
    head: api.PutDocumentsRequest,
    corpora: Sequence[Corpus],
    earlier_corpora: Collection[str],
    replace: bool,
) -> tuple[api.PutDocumentsResponse, list[Tracker]]:
    held = await _held(gateway, head.bank)
    if not replace:
        await keep_rows_apart(
            gateway, head.bank, corpora, lambda other: other in earlier_corpora or has_vanished(other)
        )
    for corpus in corpora:
        files = {document.likely_file for document in held if document.source == corpus.source}
        if files and corpus.path.is_dir():
            corpus.keep_reading(files)
    distinct = {corpus.source: corpus for corpus in reversed(corpora)}.values()
    trackers = [await asyncio.to_thread(Tracker, corpus, held, earlier_corpora) for corpus in distinct]
    return await put(streamed(head, _documents(corpora, trackers, replace))), trackers


def _documents(corpora: Sequence[Corpus], trackers: Iterable[Tracker], replace: bool) -> Iterator[api.Document]:
    by_source = {tracker.corpus.source: tracker for tracker in trackers}
    for document in documents_of(corpora):
        document.derived_id = not replace
        if tracker := by_source.get(document.source):
            tracker.adopt(document)
        yield document


def _too_many(tracker: Tracker, ids: list[str]) -> str:
    if len(ids) <= tracker.count / 2:
        return ""
    return f"{len(ids):,} of the {tracker.count:,} documents from {tracker.corpus.path} are gone ({examples(ids)})"


async def _held(gateway: Api, bank: str, files: Sequence[str] = ()) -> list[Held]:
    request = api.ListDocumentsRequest(bank=bank, origins=True, files=files)
    try:
        async with aclosing(gateway.list_documents(request)) as pages:
            return [Held.of(document) async for page in pages for document in page.documents if document.source]
    except NotFound:
        return []


async def _delete(
    gateway: Api, head: api.PutDocumentsRequest, corpora: Sequence[Corpus], ids: Iterable[str]
) -> list[str]:
    """Those that none of the corpora has: a document may have moved from one to another. Returns them."""
    gone = [id for id in dict.fromkeys(ids) if not any(id in corpus for corpus in corpora)]
    for start in () if head.dry_run else range(0, len(gone), _IDS_PER_CALL):
        some = gone[start : start + _IDS_PER_CALL]
        await gateway.delete_documents(api.DeleteDocumentsRequest(bank=head.bank, ids=some, background=head.background))
    return gone
