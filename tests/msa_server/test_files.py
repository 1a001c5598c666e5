import json
import os
from pathlib import Path

import pytest

from msa_core.errors import InvalidArgument, NotFound
from msa_server import metrics
from msa_server.files.corpus import read_corpus
from msa_server.files.questions import Case, read_questions

FRENCH = "Le café de Brâncu ferme à midi — “déjà”, dit-elle.\nIl coûte 3 € par jour.\n"
RUSSIAN = "Маяк Волна построен в 1871 году. Он стоит на высоком берегу, и его видно далеко в море.\n"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    ("text", "encoding"),
    [*((FRENCH, e) for e in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252")), (RUSSIAN, "cp1251")],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(text, encoding, newline, tmp_path):
    [document] = read_corpus(write(tmp_path / "a.txt", text.replace("\n", newline).encode(encoding))).documents
    assert (document.id, document.text) == ("a.txt", text)


def test_a_folders_ids_begin_with_its_name_and_nothing_is_dropped_unreported(tmp_path, monkeypatch):
    root = tmp_path / "notes"
    for name, content in {"2025/a.md": "A", "B.TXT": "B", "empty.md": " \n", "c.png": "x", ".git/d.md": "D"}.items():
        write(root / name, content)
    write(root / "binary.txt", bytes(range(256)))
    (root / "dangling.md").symlink_to("nowhere")
    os.mkfifo(root / "pipe.txt")
    monkeypatch.chdir(root)
    for path in (root, Path()):
        corpus = read_corpus(path)
        assert [document.id for document in corpus.documents] == ["notes/B.TXT", "notes/2025/a.md"]
        assert corpus.skipped == ["notes/c.png", "notes/empty.md", "notes/pipe.txt"]
        assert list(corpus.unreadable) == ["notes/binary.txt", "notes/dangling.md"]
    assert [corpus.lacks(f"notes/{name}") for name in ("B.TXT", "binary.txt", "gone.md")] == [False, False, True]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('["a", "b"]', [("0", "a", "", True), ("1", "b", "", True)]),
        (
            '{"id": 0, "text": "a\u2028b", "title": "T", "x": 1}\n\n{"text": "c"}\n',
            [("0", "a\u2028b", "T", False), ("1", "c", "", True)],
        ),
        (json.dumps([{"id": "x", "text": "a"}], indent=2), [("x", "a", "", False)]),
        (json.dumps({"id": "x", "text": "a"}, indent=2), [("x", "a", "", False)]),
        ("", []),
    ],
)
def test_json_lists_and_lines_are_read(content, expected, tmp_path):
    documents = read_corpus(write(tmp_path / "c.json", content)).documents
    assert [(d.id, d.text, d.title, d.derived_id) for d in documents] == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"text": "a"}\n{"text": ', "line 2: not valid JSON"),
        ('["a",\n"b",]', "line 2: not valid JSON"),
        ('{"body": "a"}', 'line 1: "text" is missing.*body'),
        ('["a", 5]', "item 1: expected a string"),
        ('[{"text": ["a"]}]', '"text" must be a string'),
        ('{"id": "x", "text": "a"}\n{"id": "x", "text": "b"}', "line 2: the id 'x' appears twice"),
        (r'["\ud800"]', "surrogate"),
        pytest.param("[" * 100_000, "not usable JSON", id="deep"),
    ],
)
def test_a_bad_corpus_names_the_place_and_the_fault(content, cause, tmp_path):
    with pytest.raises(InvalidArgument, match=cause):
        read_corpus(write(tmp_path / "c.jsonl", content))


def test_a_missing_file_and_an_unknown_kind_are_named(tmp_path):
    for read in (read_corpus, read_questions):
        with pytest.raises(NotFound, match=r"nope\.json"):
            read(tmp_path / "nope.json")
    with pytest.raises(InvalidArgument, match=r"a\.pdf"):
        read_corpus(write(tmp_path / "a.pdf", "%PDF"))


def test_questions_take_loose_types_and_ignore_other_keys(tmp_path):
    content = '["bare", {"question": "q", "answers": 308, "relevant": [26, "a"], "kind": {}}]'
    assert read_questions(write(tmp_path / "q.json", content)) == [
        Case("bare", [], []),
        Case("q", ["308"], ["26", "a"]),
    ]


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
