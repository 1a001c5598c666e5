import gzip
import io
import json
import os
import pickle
import tracemalloc
from pathlib import Path

import docx
import pyarrow
import pytest
from docx.oxml import OxmlElement
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from pypdf import PdfWriter

from msa_core.errors import NotFound
from msa_server.files import json_records
from msa_server.files.corpus import KINDS, Corpus, Reading
from msa_server.files.questions import Case, read_questions
from tests.support.files import pdf, write

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")

FRENCH = "Le café de Brâncu ferme à midi — “déjà”, dit-elle.\nIl coûte 3 € par jour.\n"
RUSSIAN = "Маяк Волна построен в 1871 году. Он стоит на высоком берегу, и его видно далеко в море.\n"
ROWS = [{"id": "a", "title": "Café", "text": 'One, "two";\nthree'}, {"id": "b", "title": "", "text": "Déjà vu"}]
TABLE = 'id,title,text\na,Café,"One, ""two"";\nthree"\nb,,Déjà vu\n'
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def read(path, content, **reading):
    """The documents, and the problems as one string."""
    corpus = Corpus(write(path, content), Reading(**reading))
    return list(corpus), "\n".join(map(str, corpus.problems))


def saved(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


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


def test_html_gives_its_visible_text_in_its_declared_encoding(tmp_path):
    markup = """<html><head><meta charset="iso-8859-2"><title> Łódź </title><style>p {}</style></head><body>
        <h1>Big  <b>n</b>ews</h1><!-- hidden --><script>alert(1)</script><p>One &amp;
        two<br>three <i>four</i> five<ul><li>a<li>b</ul><table><tr><td>x</td><td>y</td></tr></table>
        <pre>  k\n   l</pre>"""
    [document], _ = read(tmp_path / "a.html", markup.encode("iso-8859-2"))
    assert document.title == "Łódź"
    assert document.text == "Big news\n\nOne & two\nthree four five\n\na\nb\n\nx y\n\n  k\n   l"


def test_docx_gives_paragraphs_tables_and_tracked_insertions_in_order(tmp_path):
    source = docx.Document()
    source.core_properties.title = "Minutes"
    paragraph = source.add_paragraph("Before\tthe ")
    insertion = OxmlElement("w:ins")
    insertion.append(paragraph.add_run("table")._r)
    paragraph._p.append(insertion)
    for cell, text in zip(source.add_table(1, 2).rows[0].cells, "xy", strict=True):
        cell.text = text
    source.add_paragraph("雾山")
    [document], _ = read(tmp_path / "a.docx", saved(source.save))
    assert (document.title, document.text) == ("Minutes", "Before\tthe table\n\nx | y\n\n雾山")


def test_a_pdf_keeps_its_pages_and_warns_of_those_without_text(tmp_path, caplog):
    [document], _ = read(tmp_path / "a.pdf", pdf("One.", "", "Three."))
    assert (document.text, document.page_starts) == ("One.\n\nThree.\n\n", [0, 6, 6])
    assert "1 of the 3 pages" in caplog.text


def locked_pdf():
    writer = PdfWriter(clone_from=io.BytesIO(pdf("Secret.")))
    writer.encrypt("password", algorithm="AES-256")
    return saved(writer.write)


@pytest.mark.parametrize(
    ("name", "content", "kept", "cause"),
    [
        ("c.jsonl", '"a"\n{"text": \n"c"', ["0", "2"], "line 2: not valid JSON"),
        (
            "c.jsonl",
            '{"body": "a"}\n{"body": "b"}',
            [],
            "line 1: \"text\" is missing or empty; its fields are ['body']",
        ),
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
        ("c.csv", "name,body\na,b", [], "no column named \"text\"; it begins 'name,body'"),
        ("c.csv", "id,text\na,one, two\nb,fine\nc,", ["b"], "line 2: it has 3 cells under 2 names"),
        ("c.csv", 'id,text\na,fine\nb,"open\nc,lost', ["a"], "line 3: a quoted cell"),
        ("c.csv", "text,Text\na,b", [], "two columns"),
        ("c.pkl", pickle.dumps([Path("a")]), [], "it names pathlib"),
        ("c.pkl", pickle.dumps({"a": 1}), [], "holds a dict"),
        ("c.parquet", PARQUET[:-9], [], "Parquet"),
        ("c.jsonl.gz", gzip.compress(LINES.encode())[:-9], [], "damaged gzip"),
        ("scan.pdf", pdf("", ""), [], "probably a scan"),
        ("locked.pdf", locked_pdf(), [], "password"),
        ("a.docx", b"PK", [], "DOCX"),
        ("a.xlsx", b"PK", [], "--format"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_place_and_the_rest_is_kept(name, content, kept, cause, tmp_path):
    corpus = Corpus(write(tmp_path / name, content))
    assert [document.id for document in corpus] == kept
    assert name in str(corpus.problems[0]) and cause in str(corpus.problems[0])
    assert not corpus.lacks("one that may be in the unread part")


@given(kind=st.sampled_from(KINDS), data=st.data())
def test_a_damaged_file_never_crashes_a_reader(kind, data, tmp_path_factory):
    sound = {".pdf": pdf("One."), ".parquet": PARQUET, ".pkl": pickle.dumps(ROWS), ".csv": TABLE.encode()}.get(
        kind, LINES.encode()
    )
    at = data.draw(st.integers(0, len(sound)))
    content = sound[:at] + data.draw(st.binary(max_size=6)) + sound[at + data.draw(st.integers(0, 40)) :]
    documents, problems = read(tmp_path_factory.getbasetemp() / f"damaged{kind}", content)
    assert all(document.id for document in documents) and (not problems or "damaged" in problems)


def test_a_folders_ids_begin_with_its_name_and_nothing_is_dropped_unreported(tmp_path, monkeypatch):
    root = tmp_path / "notes"
    files = {"2025/a.md": "A", "B.TXT": "B", "empty.md": " \n", "c.png": "x", ".git/d.md": "D", "rows.csv": "text\nR"}
    for name, content in (files | {"binary.txt": bytes(range(256)) + bytes(50), "package.json": '{"name": 1}'}).items():
        write(root / name, content)
    (root / "dangling.md").symlink_to("nowhere")
    os.mkfifo(root / "pipe.txt")
    monkeypatch.chdir(root)
    for path in (root, Path()):
        corpus = Corpus(path)
        assert [document.id for document in corpus] == ["notes/B.TXT", "notes/rows.csv#0", "notes/2025/a.md"]
        assert corpus.skipped == ["notes/c.png", "notes/empty.md", "notes/package.json", "notes/pipe.txt"]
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
def test_a_cell_that_only_looks_like_a_number_stays_text_with_a_warning(cell, value, warned, tmp_path, caplog):
    path = write(tmp_path / "a.csv", f"text;Price\none;{cell}\ntwo;{cell}\n")
    assert [document.metadata["price"] for document in Corpus(path, Reading(metadata_columns=("price",)))] == [
        value
    ] * 2
    assert ['line 2: "price"' in message for message in caplog.messages] == [True] * warned
