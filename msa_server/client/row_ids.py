"""Keeps apart the rows of two files that have no ids of their own.

A file's rows are named by their indices alone, or after the file's name. If another source has those ids, they are
named after as much more of the file's path as it takes.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath

from msa_core.errors import NotFound
from msa_core.proto import api
from msa_server.files.corpus import Corpus
from msa_server.services import Api


async def keep_rows_apart(
    gateway: Api, bank: str, corpora: Sequence[Corpus], may_be_own: Callable[[str], bool] = lambda _: False
) -> None:
    """`may_be_own` tells of a source that may be the same file, since moved."""
    claimed: dict[str, str] = {}
    for corpus in (corpus for corpus in corpora if corpus.may_be_one_table):
        await asyncio.to_thread(corpus.peek)
        qualifier = ""
        if corpus.first_row_id:
            qualifiers = dict(_first_ids(corpus))
            holders = {id: claimed.get(id) or await _holder(gateway, bank, id) for id in qualifiers}
            own = [id for id, holder in holders.items() if holder == corpus.source]
            moved = [id for id, holder in holders.items() if holder and may_be_own(holder)]
            free = [id for id, holder in holders.items() if holder is None]
            chosen = next(iter([*own, *moved, *free]), corpus.first_row_id)
            claimed[chosen] = corpus.source
            qualifier = qualifiers[chosen]
        # Beginning again also closes the file, which would otherwise stay open until its turn.
        if qualifier or corpus is not corpora[0]:
            corpus.qualify_rows(qualifier)


def _first_ids(corpus: Corpus) -> Iterator[tuple[str, str]]:
    """The ids that its first row could have, the shortest first, each with its qualifier."""
    path = PurePosixPath(corpus.source)
    key = corpus.first_row_id.removeprefix(f"{corpus.path.name}#")
    yield corpus.first_row_id, ""
    for count in range(1, len(path.parts) + 1):
        qualifier = PurePosixPath(*path.parts[-count:]).as_posix()
        if f"{qualifier}#{key}" != corpus.first_row_id:
            yield f"{qualifier}#{key}", qualifier


async def _holder(gateway: Api, bank: str, id: str) -> str | None:
    """The source of the document, which is empty if it was put through the API. None if there is no such document."""
    try:
        return (await gateway.get_document(api.GetDocumentRequest(bank=bank, id=id))).document.source
    except NotFound:
        return None
