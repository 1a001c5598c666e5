import gzip
import io
import json
import os
import pickle
import tracemalloc
from pathlib import Path

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from pypdf import PdfWriter

from msa_core.errors import InvalidArgument, NotFound
from msa_server.files.corpus import Corpus
from msa_server.files.kinds import CODE, KINDS
from msa_server.files.questions import Case, read_questions
from msa_server.files.reading import Reading
from msa_server.files.rows import json_records
from tests.support.files import FILES, pdf, read_all, saved, write, zipped

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")

FRENCH = "Le café de Brâncu ferme à midi — “déjà”, dit-elle.\nIl coûte 3 € par jour.\n"
RUSSIAN = "Маяк Волна построен в 1871 году. Он стоит на высоком берегу, и его видно далеко в море.\n"
ROWS = [{"id": "a", "title": "Café", "text": 'One, "two";\nthree'}, {"id": "b", "title": "", "text": "Déjà vu"}]
TABLE = 'id,title,text\na,Café,"One, ""two"";\nthree"\nb,,Déjà vu\n'
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def read(path, content, **reading):
    """The documents, and the problems as one string."""
    return read_all(path, content, **reading)[:2]


PARQUET = saved(lambda buffer: parquet.write_table(pyarrow.Table.from_pylist(ROWS), buffer))
SAME_ROWS = {
    "list.json": json.dumps(ROWS, indent=2),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "lines.jsonl": "\n" + LINES.replace("\n", "\r\n\r\n").replace('"text"', '"Text"'),
    "lines.JSONL.gz": gzip.compress(LINES.encode("utf-16")),
    "no-suffix": LINES.encode("utf-8-sig"),
    "plain.csv": TABLE,
    "windows.csv": TABLE.replace("\n", "\r\n").encode("cp1252"),
    "excel.csv": 'sep=;\nMy notes;;\n;;\n ID ;Title;TEXT;\na;Café;"One, ""two"";\nthree";\n;;\n\nb;;Déjà vu;\n',
    "repeated-header.csv": TABLE.replace("b,,", "id,title,text\nb,,"),
    "tabs.tsv": 'text\tid\ttitle\n"One, ""two"";\nthree"\ta\tCafé\nDéjà vu\tb\n'.encode("utf-16"),
    "table.parquet": PARQUET,
    "corpus.pkl": pickle.dumps(ROWS),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_the_same_rows_read_the_same_in_every_form(name, tmp_path):
    documents, problems = read(tmp_path / name, SAME_ROWS[name])
    assert ([{"id": d.id, "title": d.title, "text": d.text} for d in documents], problems) == (ROWS, "")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [*((FRENCH, e) for e in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252")), (RUSSIAN, "cp1251")],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(text, encoding, newline, tmp_path):
    [document], _ = read(tmp_path / "a.txt", text.replace("\n", newline).encode(encoding))
    assert (document.id, document.text) == ("a.txt", text)


def test_an_accent_far_into_a_file_decides_its_encoding(tmp_path):
    [document], _ = read(tmp_path / "a.txt", ("Plain words here.\n" * 80_000 + FRENCH).encode("cp1252"))
    assert document.text.endswith(FRENCH)


def test_rows_without_ids_are_numbered_and_columns_can_be_named(tmp_path):
    documents, _ = read(tmp_path / "c.json", '["a", "", {"text": "b\u2028c", "id": 7}]')
    assert [(d.id, d.text) for d in documents] == [("0", "a"), ("1", ""), ("7", "b\u2028c")]
    [document], _ = read(tmp_path / "export.dat", "key|body\n9|words\n", id="Key", text="body", kind=".csv")
    assert (document.id, document.text) == ("9", "words")


@given(texts=st.lists(st.text(max_size=30), max_size=8), piece=st.integers(1, 20), indent=st.sampled_from([None, 1]))
def test_a_list_reads_the_same_wherever_the_buffer_ends(texts, piece, indent, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_PIECE", piece)
        content = json.dumps([{"text": text} for text in texts], indent=indent)
        documents, problems = read(tmp_path_factory.getbasetemp() / "buffered.json", content)
    assert ([document.text for document in documents], problems) == (texts, "")


@pytest.mark.parametrize(
    ("name", "head", "row", "tail"),
    [("a.json", "[", '"{}",', '""]'), ("a.jsonl", "", '"{}"\n', '""'), ("a.csv", "text\n", "{}\n", "x")],
)
def test_a_large_file_is_never_held_whole(name, head, row, tail, tmp_path):
    corpus = Corpus(write(tmp_path / name, head + row.format("word " * 4000) * 1000 + tail))
    tracemalloc.start()
    count = sum(1 for _ in corpus)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 1001 and peak < corpus.path.stat().st_size / 3


def locked_pdf():
    writer = PdfWriter(clone_from=io.BytesIO(pdf("Secret.")))
    writer.encrypt("password", algorithm="AES-256")
    return saved(writer.write)


@pytest.mark.parametrize(
    ("name", "content", "kept", "cause"),
    [
        ("c.jsonl", '"a"\n{"text": \n"c"', ["0", "2"], "line 2: not valid JSON"),
        ("c.json", '{"body": "a"}', [], "line 1: \"text\" is missing or empty; its fields are ['body']"),
        ("c.jsonl", '{"text": "a"}\n{"body": "b"}', ["0"], 'line 2: "text" is missing or empty'),
        ("c.jsonl", '{"id": "x", "text": "a"}\n{"id": "x", "text": "b"}', ["x"], "line 2: the id 'x' appears twice"),
        ("c.jsonl", json.dumps({"text": "a", "title": "t" * 2000}) + '\n"b"', ["1"], "line 1: the title"),
        ("c.json", '["a",\n"b"\n"c"]', ["0", "1"], "line 3: not valid JSON"),
        ("c.json", '["a",\n{"text": "b', ["0"], "line 2: not valid JSON"),
        ("c.json", '["a"', ["0"], "ends before its list"),
        ("c.json", '["a"]\n["b"]', ["0"], "line 2: not valid JSON: there is more"),
        ("c.json", '[5,\n"b"]', ["1"], "line 1: expected a string"),
        ("c.json", '[{"text": ["a"]}]', [], '"text" must be a string'),
        ("c.json", r'["\ud800"]', [], "surrogate"),
        ("c.json", "[" * 100_000, [], "not valid JSON"),
        ("c.csv", "id,text\na,one, two\nb,fine\nc,", ["b"], "line 2: it has 3 cells under 2 names"),
        ("c.csv", 'id,text\na,fine\nb,"open\nc,kept', ["a", "c"], "line 3: a quoted cell"),
        ("c.csv", "text,Text\na,b", [], "two columns"),
        ("c.pkl", pickle.dumps([Path("a")]), [], "it names pathlib"),
        ("c.pkl", pickle.dumps({"a": 1}), [], "holds a dict"),
        ("c.parquet", PARQUET[:-9], [], "Parquet"),
        ("c.jsonl.gz", gzip.compress(LINES.encode())[:-9], [], "damaged gzip"),
        ("locked.pdf", locked_pdf(), [], "password"),
        ("a.docx", b"PK", [], "DOCX"),
        ("a.xlsx", b"PK", [], "XLSX"),
        ("a.docx", b"\xd0\xcf\x11\xe0", [], "password"),
        ("a.doc", b"\xd0\xcf\x11\xe0", [], "save it as .docx"),
        ("a.zip", zipped({"a.txt": "A"}), [], "--format"),
        ("a.bin", bytes(range(256)), [], "isn't text"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_place_and_the_rest_is_kept(name, content, kept, cause, tmp_path):
    corpus = Corpus(write(tmp_path / name, content))
    assert [document.id for document in corpus] == kept
    assert name in str(corpus.problems[0]) and cause in str(corpus.problems[0])
    assert not corpus.lacks("one that may be in the unread part")


SOUND = {path.suffix: path.read_bytes() for path in [*FILES.glob("*.*"), *FILES.glob("saved-as/*")]}
SOUND |= {".parquet": PARQUET, ".pkl": pickle.dumps(ROWS), ".csv": TABLE.encode(), ".pdf": pdf("One.")}


@given(kind=st.sampled_from([kind for kind in KINDS if kind not in CODE]), data=st.data())
def test_a_damaged_file_never_crashes_a_reader(kind, data, tmp_path_factory):
    sound = SOUND.get(kind, LINES.encode())
    at = data.draw(st.integers(0, len(sound)))
    content = sound[:at] + data.draw(st.binary(max_size=6)) + sound[at + data.draw(st.integers(0, 40)) :]
    documents, problems = read(tmp_path_factory.getbasetemp() / f"damaged{kind}", content)
    assert all(document.id for document in documents) and (not problems or "damaged" in problems)


def test_a_folders_ids_begin_with_its_name_and_nothing_is_dropped_unreported(tmp_path, monkeypatch):
    root = tmp_path / "notes"
    files = {"2025/a.md": "A", "B.TXT": "B", "empty.md": " \n", "c.mp3": "x", ".git/d.md": "D", "rows.csv": "text\nR"}
    for name, content in (files | {"binary.txt": bytes(range(256)) + bytes(50), "package.json": '{"name": 1}'}).items():
        write(root / name, content)
    (root / "dangling.md").symlink_to("nowhere")
    os.mkfifo(root / "pipe.txt")
    monkeypatch.chdir(root)
    for path in (root, Path()):
        corpus = Corpus(path)
        assert [document.id for document in corpus] == ["notes/B.TXT", "notes/rows.csv#0", "notes/2025/a.md"]
        assert corpus.skipped == ["notes/c.mp3", "notes/empty.md", "notes/package.json", "notes/pipe.txt"]
        assert ["binary.txt" in str(corpus.problems[0]), "dangling.md" in str(corpus.problems[1])] == [True, True]
    gone = ["notes/gone.md", "notes/rows.csv#1"]
    maybe_there = ["notes/B.TXT", "notes/binary.txt", "notes/package.json#0", "a record's own id"]
    assert list(filter(corpus.lacks, gone + maybe_there)) == gone


def test_questions_take_loose_types_and_ignore_other_keys(tmp_path):
    content = '["bare", {"question": "q", "answers": 308, "relevant": [26, "a"], "kind": {}}]'
    assert read_questions(write(tmp_path / "q.json", content)) == [
        Case("bare", [], []),
        Case("q", ["308"], ["26", "a"]),
    ]
    with pytest.raises(NotFound, match=r"nope\.json"):
        read_questions(tmp_path / "nope.json")


@pytest.mark.parametrize(
    ("cell", "value", "warned"),
    [("12.5", 12.5, False), ("007", "007", False), ("2024-05-01", "2024-05-01", False)]
    + [(cell, cell, True) for cell in ("12,5", "1,200.75", "1\xa0200", "$12.5", "１２", "5%")],
)
def test_a_cell_that_only_looks_like_a_number_stays_text_with_a_warning(cell, value, warned, tmp_path):
    content = f"text;Price\none;{cell}\ntwo;{cell}\n"
    documents, _, notices = read_all(tmp_path / "a.csv", content, metadata_columns=("price",))
    assert [document.metadata["price"] for document in documents] == [value] * 2
    assert notices.count('"price" holds') == notices.count("line 2") == warned


def test_an_encoding_can_be_named_and_a_guess_is_told(tmp_path):
    content = "It’s ¾".encode("cp1252")
    assert "--encoding" in read_all(tmp_path / "a.txt", content)[2]
    [document], _, notices = read_all(tmp_path / "a.txt", content, encoding="cp1252")
    assert (document.text, notices) == ("It’s ¾", "")
    [document], _ = read(tmp_path / "a.csv", "text\nCafé".encode("utf-8-sig"), encoding="utf-8")
    assert document.text == "Café"
    for name in ("nope", "base64", "idna"):
        with pytest.raises(InvalidArgument, match="isn't an encoding"):
            Reading(encoding=name)
