"""Files that are one document, stored as a person reads them."""

import json
import re
import zipfile
from email.message import EmailMessage

import docx
import pytest
from docx.enum.style import WD_STYLE_TYPE
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from PIL import Image, ImageDraw, ImageFont

from msa_server.files.documents import ocr
from msa_server.files.reading import Reading
from tests.support.files import FILES, read_all, read_one, saved, zipped

CASES = [json.loads(line) for line in (FILES / "cases.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_an_ordinary_file_is_stored_as_it_reads(case):
    documents, problems, _ = read_all(FILES / case["file"])
    text = " ".join(" ".join(document.text for document in documents).split())
    assert not problems
    assert [pattern for pattern in case["contains"] if not re.search(pattern, text)] == []
    assert [pattern for pattern in case["absent"] if re.search(pattern, text)] == []


@pytest.mark.parametrize("kind", ["docx", "odt", "rtf", "html", "epub", "pdf"])
def test_one_document_reads_the_same_in_every_format(kind):
    text, notices = read_one(FILES / f"saved-as/manual.{kind}")
    assert "It held 10⁶ spores in H₂O, ~~60~~ 30 days, " in text and "café, Zürich, Москва." in text
    assert "| Route | Adult | Child | Dog |\n| --- | --- | --- | --- |\n| Island | 12 |  | 3 |" in text
    assert "secret" not in text and "a comment" not in text and "pictures (1)" in notices
    # The book lost its page header and its list's numbers when it was saved, and the PDF its symbol font.
    assert kind == "epub" or (text.count("Procedure QP-208") == 1 and "1. Close.\n2. Bleed." in text)
    assert kind == "pdf" or ("μm thick" in text and "hidden text (1)" in notices)


@pytest.mark.parametrize("kind", ["pptx", "odp"])
def test_a_deck_keeps_its_slides_numbers_past_empty_and_hidden_ones(kind):
    [deck], _, notices = read_all(FILES / f"saved-as/deck.{kind}")
    first, second, third, fourth = deck.page_starts
    assert deck.slides and deck.text[first:second] == "## First\n\n- 10⁶\n\n> Speaker note\n\n"
    assert second == third and deck.text[third:].startswith("Third no title") and fourth == len(deck.text)
    assert "hidden slides (1)" in notices


@pytest.mark.parametrize("name", ["manual.docx", "manual.odt", "manual.rtf", "manual.epub", "deck.pptx", "stock.ods"])
def test_a_file_without_a_suffix_is_known_by_its_content(name, tmp_path):
    path = FILES / "saved-as" / name
    assert read_all(tmp_path / "file", path.read_bytes())[0][0].text == read_all(path)[0][0].text


def word(*runs):
    """A document of one paragraph, from the XML of its content."""
    document = docx.Document()
    document.styles.add_style("Up", WD_STYLE_TYPE.CHARACTER).font.superscript = True
    document.styles.add_style("Higher", WD_STYLE_TYPE.CHARACTER).base_style = document.styles["Up"]
    document.styles.add_style("Gone", WD_STYLE_TYPE.CHARACTER).font.hidden = True
    document.element.body.insert(0, parse_xml(f"<w:p {nsdecls('w')}>{''.join(runs)}</w:p>"))
    return saved(document.save)


def run(text, formatting=""):
    return f"<w:r><w:rPr>{formatting}</w:rPr><w:t xml:space='preserve'>{text}</w:t></w:r>"


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([run("10"), run("-3", "<w:rStyle w:val='Higher'/>")], "10⁻³"),
        ([run("2"), run("n+1", "<w:vertAlign w:val='superscript'/>")], "2^(n+1)"),
        ([run("1"), run("st", "<w:vertAlign w:val='superscript'/>")], "1st"),
        ([run("m"), run("2", "<w:position w:val='6'/>")], "m²"),
        (
            [run("a"), run("b", "<w:rStyle w:val='Gone'/>"), run("c", "<w:rStyle w:val='Gone'/><w:vanish w:val='0'/>")],
            "ac",
        ),
        ([run("5"), run("6", "<w:dstrike/>"), run("7")], "5 ~~6~~ 7"),
        (["<w:del><w:r><w:delText>60</w:delText></w:r></w:del>", f"<w:ins>{run('30')}</w:ins>"], "30"),
        ([f"<w:moveFrom>{run('60')}</w:moveFrom>", f"<w:moveTo>{run('30')}</w:moveTo>"], "30"),
        (["<w:r><w:sym w:font='Symbol' w:char='F0B1'/><w:sym w:font='Symbol' w:char='F0B3'/></w:r>"], "±≥"),
        (["<w:r><w:sym w:font='Wingdings' w:char='F0FE'/></w:r>", run(" Paid")], "☑ Paid"),
        (
            [
                run("Name: "),
                f"<w:sdt><w:sdtPr><w:showingPlcHdr/></w:sdtPr><w:sdtContent>{run('Click')}</w:sdtContent></w:sdt>",
            ],
            "Name:",
        ),
        ([run("a*b_c [d] 1 &lt; 2")], "a*b_c [d] 1 < 2"),
        ([run("# of units")], "\\# of units"),
    ],
)
def test_words_formatting_that_changes_the_meaning_is_written_out(runs, expected, tmp_path):
    assert read_one(tmp_path / "a.docx", word(*runs))[0] == expected


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("<h1>Big  <b>n</b>ews</h1><!-- no --><script>no</script><p>A &amp;\n b<br>c", "# Big news\n\nA & b\nc"),
        ("<style>.x{display:none} .x.y{display:block}</style><p class=x>no<p class='x y'>yes", "yes"),
        ("<style>@media print{p{display:none}}</style><body style='display:none'><p>yes", "yes"),
        ("<style>.was{text-decoration:line-through}</style><span class=was>40</span>35", "~~40~~ 35"),
        ("10<span style='vertical-align:super'>6</span> <s>1</s><strike>2</strike>", "10⁶ ~~1~~ ~~2~~"),
        ("<ol type=I reversed><li>a<li value=9>b<ul><li>c</ul><li>d</ol>", "III. a\nIX. b\n  - c\nVIII. d"),
        ("<label><input type=checkbox checked>A</label><input type=radio>B<input value=7>", "☒ A ☐ B 7"),
        ("<select><option>a<option selected>b</select><input type=hidden value=no>", "b"),
        ("<math><mfrac><mn>3</mn><mn>4</mn></mfrac></math>", "(3)/(4)"),
        ("<pre>  k\n   l  m</pre>", "```\n  k\n   l  m\n```"),
        ("<a href='http://x/'>a_b</a><img alt=Map src=m.png><img alt=m.png>", "a_b Map"),
        ("<head><title/></head><script src='a.js'/><p>after</p>", "after"),
        ("<div>" * 600 + "deep", "deep"),
        (
            "<table><tr><th rowspan=2>R<th colspan=2>Q1<tr><th>N<th>S"
            "<tr><td rowspan=2>a|b<td hidden>0<td>3<tr><td>4<td>5",
            "| R | Q1 N | Q1 S |\n| --- | --- | --- |\n| a\\|b |  | 3 |\n| a\\|b | 4 | 5 |",
        ),
        ("<table><tr><td>Ann<td>31<tr><td>Bo<td>45</table>", "| Ann | 31 |\n| Bo | 45 |"),
        ("<table><tr><td><h2>Menu</h2><td><p>a<p>b</table>", "## Menu\n\na\n\nb"),
    ],
    ids=lambda value: value[:30],
)
def test_a_web_page_gives_what_a_browser_shows(markup, expected, tmp_path):
    assert read_one(tmp_path / "a.html", markup)[0] == expected


def test_a_web_page_is_read_in_its_declared_encoding_and_nothing_that_it_links_to_is(tmp_path):
    (tmp_path / "a.css").write_text("p { display: none }")
    markup = f'<meta charset="iso-8859-2"><title> Łódź </title><link rel=stylesheet href="{tmp_path}/a.css"><p>Żuraw'
    [document], *_ = read_all(tmp_path / "a.html", markup.encode("iso-8859-2"))
    assert (document.title, document.text) == ("Łódź", "Żuraw")


def message(subject, body="Hello.", **html):
    mail = EmailMessage()
    mail["Subject"] = subject
    mail.set_content(body, charset="iso-8859-1")
    if html:
        mail.add_alternative(html["html"], subtype="html")
    return mail


def test_a_message_has_its_richest_body_and_its_attachments_text(tmp_path):
    mail = message("Café", "See the HTML.", html="<p>10<sup>6</sup></p>")
    for name in ("symbol.docx", "plain-table.csv"):
        mail.add_attachment((FILES / name).read_bytes(), "application", "octet-stream", filename=name)
    mail.add_attachment(b"PK", "application", "zip", filename="a.zip")
    mail.add_attachment(b"broken", "application", "pdf", filename="b.pdf")
    mail.add_attachment(message("Earlier", "Déjà vu."))
    [document], _, notices = read_all(tmp_path / "a.eml", bytes(mail))
    assert document.title == "Café" and "See the HTML" not in document.text
    for expected in ("10⁶", "# Attachment: symbol.docx\n\nThe coating is 40 μm", "product: Kettle", "Déjà vu."):
        assert expected in document.text
    assert "attachments of other kinds (1)" in notices and "'b.pdf' isn't a readable PDF" in notices


@pytest.mark.parametrize("ending", [b"\r\n", b"\r"])
def test_a_message_reads_the_same_with_other_line_ends_and_a_padded_header(ending, tmp_path):
    content = (FILES / "message.eml").read_bytes().replace(b"printable", b"printable ").replace(b"\n", ending)
    assert read_one(tmp_path / "a.eml", content) == read_one(FILES / "message.eml")


def test_each_message_of_a_mailbox_is_a_document(tmp_path):
    bodies = ["First.\nFrom here on, it rains.\n>From there too.", "Second."]
    box = b"".join(b"From a@b.c Mon Mar  4 09:00:00 2024\n" + bytes(message("S", body)) + b"\n" for body in bodies)
    documents, *_ = read_all(tmp_path / "a.mbox", box)
    assert [document.id for document in documents] == ["a.mbox#0", "a.mbox#1"]
    assert documents[0].text.endswith("First.\nFrom here on, it rains.\nFrom there too.")


def test_a_locked_book_is_refused_by_name(tmp_path):
    with zipfile.ZipFile(FILES / "book.epub") as book:
        chapter = next(name for name in book.namelist() if "html" in name and "nav" not in name)
    lock = {"META-INF/encryption.xml": f'<encryption><CipherReference URI="{chapter}"/></encryption>'}
    assert "DRM" in read_all(tmp_path / "a.epub", zipped(lock, like=FILES / "book.epub"))[1]


def test_an_image_is_recognised_and_without_ocr_is_reported(tmp_path):
    image = Image.new("RGBA", (700, 120))
    ImageDraw.Draw(image).text((20, 30), "The ferry leaves at noon.", "black", ImageFont.load_default(40))
    content = saved(lambda buffer: image.save(buffer, "png"))
    assert read_one(tmp_path / "in/a.png", content) == (
        "The ferry leaves at noon.",
        f"{tmp_path}/in/a.png: {ocr.REMARK}",
    )
    assert "is an image, and OCR is turned off" in read_all(tmp_path / "in/a.png", ocr=False)[1]
    assert "passed over images, because OCR is turned off (1)" in read_all(tmp_path / "in", ocr=False)[2]


def test_without_the_extra_the_message_names_it(monkeypatch):
    monkeypatch.setattr(ocr, "find_spec", lambda _: None)
    assert "the `ocr` extra" in ocr.why_not(Reading())
