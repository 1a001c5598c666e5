import numpy
import pytest
import torch

from memory_node.search import sign_index, tile
from memory_node.search.changes import Removal
from memory_node.search.query import Query
from memory_node.search.scoring import score_chosen
from msa_core.routing import Reductions
from tests.support.tables import Table

WIDTH = 96


@pytest.mark.parametrize(
    ("rows", "wanted", "share"), [(1, 100, 1), (3, 7, 0.5), (32, 50, 1), (1, 500, 0.01), (2, 1, 0)]
)
def test_the_kernel_shortlists_what_numpy_does(build, rows, wanted, share):
    if not build:
        pytest.skip("numpy is the oracle")
    torch.manual_seed(0)
    planes = torch.randint(256, (3, 700, sign_index.BLOCK // 8), dtype=torch.uint8).numpy()
    votes = sign_index.votes_of(torch.randn(rows, 700).numpy())
    arguments = (planes, votes, sign_index.mask_of((torch.rand(9001) < share).numpy()), wanted)
    found = sign_index.compiled(*arguments).tolist()
    assert found == sign_index.in_numpy(*arguments).tolist() and bool(found) == bool(share)


def test_the_index_follows_writes_deletes_and_filters(build, monkeypatch):
    """Each topic has eight passages near it. All keys share an offset, which signs alone wouldn't see past."""

    def numbers(topic, version, allowed=None):
        query = Query(topics[topic].view(1, 1, 1, -1), version, 4, Reductions(), allowed)
        scored.clear()
        [hits], chunks = indexed.search(0, [query]), sum(scored)
        assert [hits] == exact.search(0, [query]) and 0 < chunks < 400
        return {hit.number for hit in hits}

    def near(topic):
        return 5 + topics[topic] + 0.3 * torch.randn(8, 2, 1, WIDTH)

    torch.manual_seed(0)
    monkeypatch.setattr(sign_index, "MIN_CHUNKS", 1000)
    scored, topics = [], torch.randn(3, WIDTH)
    monkeypatch.setattr(tile, "score_chosen", lambda *a: scored.append(len(a[1])) or score_chosen(*a))
    tables = indexed, exact = Table(indexed=True), Table()
    batches = [near(0), *(5 + torch.randn(n, 1, 1, WIDTH) for n in (701, 1003, 4500)), near(1), near(2)]
    first = 0
    for version, batch in enumerate(batches, 1):
        for table in tables:
            table.put(batch.unbind(), first, version)
        first += len(batch)
    assert numbers(0, 6) < set(range(8)) and numbers(2, 6) < set(range(first - 8, first))
    gone = numbers(1, 5)

    for table in tables:
        table.remove([Removal(number, 7) for number in (*gone, *range(8, 700))])
    rest = set(range(first - 16, first - 8)) - gone
    assert numbers(1, 6) == gone and numbers(1, 7) == rest
    assert numbers(0, 7, numpy.packbits(numpy.arange(first) % 2, bitorder="little").tobytes()) == {1, 3, 5, 7}
    size = indexed.nbytes
    indexed.purge(7)
    assert numbers(1, 7) == rest and indexed.nbytes < size


def test_a_short_token_does_not_crowd_out_a_long_one(build, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(sign_index, "MIN_CHUNKS", 1000)
    tokens, keys = torch.randn(2, WIDTH) * torch.tensor([[1], [0.1]]), torch.randn(6000, WIDTH)
    keys[:4] += tokens[0]
    keys[4:600] = tokens[1].sign()
    table = Table(indexed=True)
    table.put(keys.view(-1, 1, 1, WIDTH).unbind(), 0, 1)
    [hits] = table.search(0, [Query(tokens.view(2, 1, 1, -1), 1, 4, Reductions("mean", "max", "max"))])
    assert {hit.number for hit in hits} == {0, 1, 2, 3}
