import numpy
import pytest
import torch

from memory_node.search import sign_index, tile
from memory_node.search.changes import Addition, Removal
from memory_node.search.key_table import KeyTable
from memory_node.search.keys import Keys
from memory_node.search.query import Query
from memory_node.search.scoring import score_chosen
from msa_core.routing import Reductions
from tests.support.tables import Table

WIDTH = 96


@pytest.fixture
def scored(monkeypatch):
    """The length of each shortlist that the index gives."""
    lengths = []
    monkeypatch.setattr(tile, "score_chosen", lambda *a: lengths.append(len(a[1])) or score_chosen(*a))
    return lengths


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


def test_the_index_follows_writes_deletes_and_filters(build, scored):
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
    topics = torch.randn(3, WIDTH)
    tables = indexed, exact = Table(indexed=True), Table()
    batches = [
        near(0),
        *(5 + torch.randn(n, 1, 1, WIDTH) for n in (701, sign_index.MIN_CHUNKS, 4500)),
        near(1),
        near(2),
    ]
    first = 0
    for version, batch in enumerate(batches, 1):
        for table in tables:
            table.put(batch.unbind(), first, version)
        first += len(batch)
    assert numbers(0, 6) < set(range(8)) and numbers(2, 6) < set(range(first - 8, first))
    gone = numbers(1, 5)

    for table in tables:
        table.remove([Removal(number, 7) for number in (*gone, *range(8, 3000))])
    rest = set(range(first - 16, first - 8)) - gone
    assert numbers(1, 6) == gone and numbers(1, 7) == rest
    assert numbers(0, 7, numpy.packbits(numpy.arange(first) % 2, bitorder="little").tobytes()) == {1, 3, 5, 7}
    size = indexed.nbytes
    indexed.purge(7)
    assert numbers(1, 7) == rest and indexed.nbytes < size


def test_a_short_token_does_not_crowd_out_a_long_one(build, scored):
    torch.manual_seed(0)
    tokens, keys = torch.randn(2, WIDTH) * torch.tensor([[1], [0.1]]), torch.randn(sign_index.MIN_CHUNKS, WIDTH)
    keys[:4] += tokens[0]
    keys[4:600] = tokens[1].sign()
    table = Table(indexed=True)
    table.put(keys.view(-1, 1, 1, WIDTH).unbind(), 0, 1)
    [hits] = table.search(0, [Query(tokens.view(2, 1, 1, -1), 1, 4, Reductions("mean", "max", "max"))])
    assert {hit.number for hit in hits} == {0, 1, 2, 3} and scored


@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
@pytest.mark.parametrize(("layers", "width"), [(18, 1024), (4, 576), (4, 4096)], ids=["MSA-4B", "135M", "8B"])
def test_a_tile_of_real_keys_can_grow_past_the_threshold(layers, width, dtype):
    keys = Keys(torch.empty(layers, 1, width, dtype=dtype), torch.empty(layers, 1), torch.empty(layers, 1))
    assert tile.TileLimit(indexed=True).chunks_of(keys) >= 2 * sign_index.MIN_CHUNKS


@pytest.mark.long
def test_the_index_serves_a_question_at_msa_4bs_key_size(scored):
    """Of 16 tokens, at a top-k of 16. It takes over 1 GB of memory."""
    torch.manual_seed(0)
    stored = torch.randn(1, 4096, 8, 128)
    keys = Keys(*(tensor.expand(18, *tensor.shape[1:]) for tensor in Keys.rounded(stored)))
    table = KeyTable(torch.device("cpu"), lambda _, numbers: [stored[:, n % 4096] for n in numbers], indexed=True)
    for first in range(0, sign_index.MIN_CHUNKS, 4096):
        table.add([Addition(first + i, 1, 1) for i in range(4096)], keys)
    [hits] = table.search(17, [Query(stored[0, :16, None], 1, 16, Reductions())])
    assert len(hits) == 16 and all(hit.number % 4096 < 16 for hit in hits)
    assert 0 < sum(scored) < sign_index.MIN_CHUNKS / 8
