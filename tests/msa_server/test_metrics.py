import pytest

from msa_server.evaluation import metrics


def test_recall_counts_documents_and_not_passages():
    assert [metrics.recall(["a", "a", "x", "b"], ["a", "b"], k) for k in (1, 2, 3)] == [0.5, 0.5, 1]


@pytest.mark.parametrize(
    ("reply", "answers", "expected"),
    [
        ("The Isk!", ["isk"], (1, 1, 1)),
        ("It is the river Isk.", ["Tarn", "the Isk"], (1, 0.4, 0)),
        ("1308 points", ["308"], (0, 0, 0)),
        ("Venn, Orla", ["Orla Venn"], (0, 1, 0)),
        ("anything", ["the"], (0, 0, 0)),
    ],
)
def test_answers_are_scored_on_whole_words(reply, answers, expected):
    assert tuple(m(reply, answers) for m in (metrics.contains, metrics.f1, metrics.exact_match)) == expected
