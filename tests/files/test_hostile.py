"""Files that hang or kill their parser, or that are larger or deeper than they look."""

import gzip
import io
import signal
import tracemalloc
import zipfile
from email.message import EmailMessage

import psutil
import pytest

from msa_core.errors import InvalidArgument
from msa_server import limits
from msa_server.files import isolation
from msa_server.files.corpus import Corpus
from msa_server.files.opening import open_file
from msa_server.files.reading import Reading
from tests.support.files import FILES, read_all, read_one, write, zipped

PACKAGES = ["manual.docx", "manual.odt", "manual.epub", "deck.pptx", "deck.odp", "stock.xlsx", "stock.ods"]


def test_a_parser_that_hangs_is_given_up_on():
    parser = isolation.Parser()
    parser.process.send_signal(signal.SIGSTOP)
    with open_file(FILES / "symbol.docx", Reading()) as file, pytest.raises(InvalidArgument, match="no progress"):
        list(parser.reports(file, patience_seconds=0.1))
    parser.close()
    assert parser.process.returncode == -signal.SIGKILL


def test_a_parser_that_dies_costs_only_the_file_that_it_had(tmp_path, monkeypatch):
    for name in ("a.html", "b.html", "c.html"):
        write(tmp_path / "in" / name, f"<p>{name}")
    reports = isolation.Parser.reports

    def dying(parser, file):
        if file.name.endswith("b.html"):
            parser.process.kill()
        return reports(parser, file)

    monkeypatch.setattr(isolation.Parser, "reports", dying)
    corpus = Corpus(tmp_path / "in")
    assert [document.text for document in corpus] == ["a.html", "c.html"]
    assert "b.html: its parser crashed" in str(corpus.problems) and not corpus.lacks("in/b.html")


def test_files_that_wait_to_be_added_hold_no_parser():
    corpora = [Corpus(path) for path in FILES.glob("*.docx")]
    assert all(corpus.peek() for corpus in corpora)
    assert len([each for each in psutil.Process().children() if "msa_server.files.parsers" in each.cmdline()]) < 3


@pytest.fixture(scope="module")
def bomb(tmp_path_factory):
    path = tmp_path_factory.mktemp("bomb") / "bomb.zip"
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=4) as archive,
        archive.open("z.xml", "w") as part,
    ):
        for _ in range((limits.UNPACKED_BYTES >> 20) + 1):
            part.write(bytes(1 << 20))
    return path.read_bytes()


@pytest.mark.parametrize("name", PACKAGES)
def test_a_package_that_unpacks_to_too_much_is_refused(name, bomb, tmp_path):
    path = write(tmp_path / name, bomb)
    with zipfile.ZipFile(path, "a") as archive, zipfile.ZipFile(FILES / "saved-as" / name) as original:
        for part in original.namelist():
            archive.writestr(part, original.read(part), zipfile.ZIP_DEFLATED)
    assert "unpacks to more than" in read_all(path)[1]


def test_an_entity_never_reads_another_file(tmp_path):
    secret = write(tmp_path / "secret", "hunter22")
    with zipfile.ZipFile(FILES / "writer.odt") as original:
        head, root, rest = original.read("content.xml").decode().partition("<office:")
    content = f'{head}<!DOCTYPE x [<!ENTITY e SYSTEM "file://{secret}">]>{root}{rest.replace("November", "&e;")}'
    assert "hunter22" not in str(read_all(tmp_path / "a.odt", zipped({"content.xml": content}, FILES / "writer.odt")))


def ods(rows):
    table = 'xmlns:table="urn:oasis:names:tc:opendocument:xmlns:table:1.0"'
    return zipped({"content.xml": f"<d {table}><table:table>{rows}</table:table></d>"})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.html", "<div>" * 20_000 + "deep", "nested too deep"),
        ("a.html", "<table>" + "<tr><td colspan=999 rowspan=999>a<td>b" * 999, "more than 2,000,000 cells"),
        ("a.odt", zipped({"content.xml": "<a>" * 5000 + "</a>" * 5000}, FILES / "writer.odt"), "a.odt"),
        (
            "a.ods",
            ods('<table:table-row table:number-rows-repeated="999999999"><c><p>a</p></c></table:table-row>'),
            "repeats more than",
        ),
        ("a.json", '[{"a":' + "[" * 50 + "1" + "]" * 50 + "}]", "nested more than"),
    ],
    ids=lambda value: value if len(value) < 8 else "",
)
def test_a_small_file_that_is_too_deep_or_too_wide_is_refused_by_name(name, content, cause, tmp_path):
    documents, problems, _ = read_all(tmp_path / name, content)
    assert not documents and cause in problems


def test_files_within_files_are_read_only_so_deep(tmp_path):
    content = b"Subject: innermost\n\nThe core."
    for level in reversed(range(limits.NESTED_FILES + 2)):
        mail = EmailMessage()
        mail.set_content(f"Level {level}.")
        mail.add_attachment(content, "application", "octet-stream", filename="inner.eml")
        content = bytes(mail)
    text, notices = read_one(tmp_path / "a.eml", content)
    assert "Level 3." in text and "The core" not in text and f"within more than {limits.NESTED_FILES} other" in notices


def deflated(parts, like):
    packed = io.BytesIO()
    with zipfile.ZipFile(like) as original, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=4) as copy:
        for name, content in ({name: original.read(name) for name in original.namelist()} | parts).items():
            copy.writestr(name, content)
    return packed.getvalue()


@pytest.mark.parametrize(
    ("name", "part"),
    [("manual.docx", "word/document.xml"), ("manual.odt", "content.xml"), ("stock.xlsx", "xl/workbook.xml")],
)
@pytest.mark.parametrize(("count", "cause"), [(9_000_000, "unpacks to more than"), (2_100_000, "XML elements")])
def test_a_package_of_empty_elements_is_refused_before_it_is_parsed(name, part, count, cause, tmp_path):
    content = deflated({part: b"<d>" + b"<p/>" * count + b"</d>"}, FILES / "saved-as" / name)
    assert cause in read_all(tmp_path / name, content)[1]


def gzipped(head, filling, megabytes, tail):
    return gzip.compress(head) + gzip.compress(filling * ((1 << 20) // len(filling))) * megabytes + gzip.compress(tail)


@pytest.mark.parametrize(
    ("name", "content", "cause", "kept"),
    [
        ("a.jsonl.gz", (b'{"text": "', b"a", 120, b'"}\n{"text": "after"}'), "line 1: it has more than", ["after"]),
        ("a.json.gz", (b'["before", "', b"a", 120, b'"]'), "it has more than", ["before"]),
        ("a.csv.gz", (b"text\n", b"a", 120, b"\n"), "line 2: it has more than", []),
        ("a.jsonl.gz", (b'{"text": [', b"[],", 60, b"[]]}"), "far more memory", []),
        ("a.txt.gz", (b"", b"word ", 240, b""), "far more memory", []),
    ],
    ids=["line", "value", "cell", "lists", "text"],
)
def test_a_gzip_of_one_huge_record_is_refused_in_another_process(name, content, cause, kept, tmp_path):
    tracemalloc.start()
    documents, problems, _ = read_all(tmp_path / name, gzipped(*content))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert cause in problems and [document.text for document in documents] == kept and peak < 20 << 20
