"""BM25 over segments' postings, against its formula."""

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memory_node.search.changes import Addition
from memory_node.search.terms import Postings, TermQuery, TermTable, count, match

TERMS = st.integers(-3, 3)
# Its terms, whether it has been removed, and whether the filter allows it.
PASSAGES = st.lists(st.tuples(st.lists(TERMS, min_size=1, max_size=6), st.booleans(), st.booleans()), min_size=1)


def table_of(numbered):
    texts = [terms for _, (terms, _, _) in numbered]
    postings = Postings(numpy.concatenate(texts), numpy.array(list(map(len, texts))))
    removals = [2 if removed else 3 for _, (_, removed, _) in numbered]
    return TermTable(postings, [Addition(number, 1, 1) for number, _ in numbered], removals)


@given(PASSAGES, st.lists(st.integers(-4, 4), unique=True), st.integers(1, 4))
def test_counts_and_scores_are_those_of_the_visible_passages(passages, asked, size):
    numbered = list(enumerate(passages))
    tables = [table_of(numbered[start : start + size]) for start in range(0, len(numbered), size)]
    bits = sum(allowed << number for number, (_, _, allowed) in numbered)
    query = TermQuery(asked, 2, bits.to_bytes((bits.bit_length() + 7) // 8, "little"))
    seen = {number: terms for number, (terms, removed, allowed) in numbered if allowed and not removed}
    having = [sum(term in terms for terms in seen.values()) for term in asked]
    assert count(tables, query) == (len(seen), sum(map(len, seen.values())), having)

    def score(terms):
        repeats = [terms.count(term) for term in asked]
        return sum(weight * 2.2 * n / (n + 0.3 + 0.9 * len(terms) / 3) for weight, n in enumerate(repeats, 1))

    hits = match(tables, query, range(1, len(asked) + 1), mean_length=3, top_k=1000)
    assert dict(hits) == pytest.approx({number: score(terms) for number, terms in seen.items() if score(terms)})
    assert match(tables, query, range(1, len(asked) + 1), mean_length=3, top_k=2) == hits[:2]
