"""What `msa add --sync` deletes."""

from contextlib import aclosing

from msa_core.errors import InvalidArgument, NotFound
from msa_core.proto import api
from msa_server.cli.loading import examples
from msa_server.files.corpus import Corpus
from msa_server.services import Api

_IDS_PER_CALL = 5000


async def ids_from(gateway: Api, bank: str, corpus: Corpus) -> list[str]:
    """The bank's documents that came from this corpus."""
    request = api.ListDocumentsRequest(bank=bank, source=corpus.source, ids_only=True)
    try:
        async with aclosing(gateway.list_documents(request)) as pages:
            return [document.id async for page in pages for document in page.documents]
    except NotFound:
        return []


def gone(corpus: Corpus, held: list[str], force: bool) -> list[str]:
    """Those of `held` that the corpus no longer has. Losing most is more often an accident than a wish."""
    ids = list(filter(corpus.lacks, held))
    if len(ids) > len(held) / 2 and not force:
        raise InvalidArgument(
            f"{len(ids):,} of the {len(held):,} documents from {corpus.path} are gone ({examples(ids)}); "
            "nothing was deleted, and --force would delete them"
        )
    return ids


async def delete(gateway: Api, bank: str, ids: list[str]) -> None:
    for start in range(0, len(ids), _IDS_PER_CALL):
        await gateway.delete_documents(api.DeleteDocumentsRequest(bank=bank, ids=ids[start : start + _IDS_PER_CALL]))
