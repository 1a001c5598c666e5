"""Word documents."""

import secrets
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath

from lxml import etree

from msa_core.errors import MsaError
from msa_server.files.documents import office
from msa_server.files.documents.symbols import in_font
from msa_server.files.documents.text import TICKED, UNTICKED, Text, lowered, raised
from msa_server.files.notes import Notes
from msa_server.files.opening import File, kind_of
from msa_server.files.package import Element, Package, attribute, remove, text_of

_OFF = ("0", "false", "off")
_LONGEST_STYLE_CHAIN = 16
# Raised or lowered by so many half-points, a run reads as an exponent or an index.
_SHIFT = 4


def read(file: File, read_embedded: Callable[[File], str]) -> Text:
    package = Package(file)
    main = package.main_part()
    styles = _Styles([package.xml(part) for part in package.related(main, "styles")])
    margin_parts = package.related(main, "header", "footer")
    for part in [main, *margin_parts, *package.related(main, "footnotes", "endnotes")]:
        _rewrite(package.xml(part), styles, file.notes)
    for part in package.related(main, "comments"):
        file.notes.leave_out("comments", len(package.xml(part)))
    inserted = _take_inserted_files(package, main, file, read_embedded)

    body = office.convert(package.zipped(), "docx", file)
    for placeholder, text in inserted.items():
        body = body.replace(placeholder, text)
    lines = (_line_of(paragraph) for part in margin_parts for paragraph in package.xml(part).iter("{*}p"))
    return Text("\n\n".join([*office.margins(lines), body]), package.title())


class _Styles:
    def __init__(self, parts: list[Element]) -> None:
        self._by_id = {attribute(style, "styleId"): style for part in parts for style in part.iter("{*}style")}
        self._inherited: dict[str, dict[str, Element]] = {}

    def of_run(self, run: Element, paragraph_style: str) -> dict[str, Element]:
        """Its formatting by name: its own, or else its style's, or else its paragraph's."""
        own = _properties(run)
        return self._of_style(paragraph_style) | self._of_style(attribute(own.get("rStyle"), "val")) | own

    def _of_style(self, id: str) -> dict[str, Element]:
        if id not in self._inherited:
            properties: dict[str, Element] = {}
            style = self._by_id.get(id)
            for _ in range(_LONGEST_STYLE_CHAIN):
                if style is not None:
                    properties = _properties(style) | properties
                    style = self._by_id.get(attribute(style.find("{*}basedOn"), "val"))
            self._inherited[id] = properties
        return self._inherited[id]


def _properties(owner: Element) -> dict[str, Element]:
    return {etree.QName(each).localname: each for each in owner.iterfind("{*}rPr/*")}


def _is_on(switch: Element | None) -> bool:
    return switch is not None and attribute(switch, "val") not in _OFF


def _rewrite(part: Element, styles: _Styles, notes: Notes) -> None:
    """Turns into plain characters all that anydoc would lose."""
    for prompt in part.findall(".//{*}sdtPr/{*}showingPlcHdr"):
        # An unfilled control shows "Click here to enter text".
        for text in next(prompt.iterancestors("{*}sdt")).iter("{*}t"):
            text.text = ""
    for field in part.findall(".//{*}ffData"):
        _write_out_form_field(field)
    for run, paragraph_style in list(_runs(part)):
        formatting = styles.of_run(run, paragraph_style)
        if _is_on(formatting.get("vanish")):
            notes.leave_out("pieces of hidden text", bool(text_of(run).strip()))
            for content in [each for each in run if etree.QName(each).localname != "fldChar"]:
                remove(content)
        else:
            _write_out_run(run, formatting)


def _runs(part: Element) -> Iterator[tuple[Element, str]]:
    """Each with its paragraph's style."""
    for run in part.iter(_tag(part, "r")):
        paragraph = next(run.iterancestors("{*}p"), run)
        yield run, attribute(paragraph.find("{*}pPr/{*}pStyle"), "val")


def _write_out_run(run: Element, formatting: dict[str, Element]) -> None:
    font = attribute(formatting.get("rFonts"), "ascii")
    alignment = attribute(formatting.get("vertAlign"), "val")
    position = attribute(formatting.get("position"), "val")
    shift = int(position) if position.lstrip("-").isdecimal() else 0
    for element in run.findall("{*}t") + run.findall("{*}sym"):
        if etree.QName(element).localname == "sym":
            text = in_font(chr(int(attribute(element, "char"), 16)), attribute(element, "font"))
            element.tag = _tag(run, "t")
        else:
            text = in_font(element.text or "", font)
        is_short = len(text.strip()) <= 3
        if alignment == "superscript" or (shift >= _SHIFT and is_short):
            text = raised(text)
        elif alignment == "subscript" or (shift <= -_SHIFT and is_short):
            text = lowered(text)
        element.text = text


def _write_out_form_field(field: Element) -> None:
    """A tick box or a drop-down list has its value only in its settings."""
    box = field.find("{*}checkBox")
    choices = field.find("{*}ddList")
    if box is not None:
        state = box.find("{*}checked")
        value = TICKED if _is_on(box.find("{*}default") if state is None else state) else UNTICKED
    elif choices is not None:
        index = int(attribute(choices.find("{*}result"), "val") or attribute(choices.find("{*}default"), "val", "0"))
        value = "".join(attribute(entry, "val") for entry in choices.findall("{*}listEntry")[index : index + 1])
    else:
        return
    run = next(field.iterancestors("{*}r"))
    run.addprevious(_run_of(run, value))


def _take_inserted_files(
    package: Package, main: str, file: File, read_embedded: Callable[[File], str]
) -> dict[str, str]:
    """Puts a placeholder where a whole file was inserted. Returns each one's text."""
    links = package.relationships(main)
    inserted = {}
    for chunk in package.xml(main).findall(".//{*}altChunk"):
        placeholder = secrets.token_hex(16)
        part = links[attribute(chunk, "id")].part
        try:
            inserted[placeholder] = read_embedded(file.embedded(part, kind_of(PurePosixPath(part)), package.read(part)))
        except MsaError as error:
            file.notes.remark(f"an inserted file was left out: {error}")
            continue
        chunk.clear()
        chunk.tag = _tag(chunk, "p")
        chunk.append(_run_of(chunk, placeholder))
    return inserted


def _line_of(paragraph: Element) -> str:
    pieces = (each for run in paragraph.iter("{*}r") for each in run if etree.QName(each).localname in ("t", "tab"))
    return "".join(" " if etree.QName(each).localname == "tab" else each.text or "" for each in pieces)


def _run_of(neighbour: Element, text: str) -> Element:
    run = etree.Element(_tag(neighbour, "r"))
    etree.SubElement(run, _tag(neighbour, "t")).text = text
    return run


def _tag(neighbour: Element, name: str) -> str:
    """In the neighbour's namespace, which differs between Word's two dialects."""
    return etree.QName(etree.QName(neighbour).namespace, name).text
