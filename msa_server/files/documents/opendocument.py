"""OpenDocument texts and presentations."""

import re

from lxml import etree

from msa_server.files.documents import office
from msa_server.files.documents.symbols import in_font
from msa_server.files.documents.text import Text, lowered, raised
from msa_server.files.opening import File
from msa_server.files.package import Element, Package, attribute, remove, text_of

_LONGEST_STYLE_CHAIN = 16
# These hold nothing that a reader sees, or only what a page's number takes the place of.
_UNSEEN = ("{*}tracked-changes", "{*}page-number", "{*}page-count")


def read_text(file: File) -> Text:
    package = Package(file)
    styles = _Styles(package)
    _rewrite(package.xml("content.xml"), styles, file)
    pages = package.xml("styles.xml").findall(".//{*}master-page")
    for page in pages:
        _rewrite(page, styles, file)
        for gap in page.iter("{*}s", "{*}tab"):
            gap.text = " "
    lines = (text_of(paragraph) for page in pages for paragraph in page.iter("{*}p"))
    body = office.convert(package.zipped(), "odt", file)
    return Text("\n\n".join([*office.margins(lines), body]), package.title())


def read_slides(file: File) -> Text:
    """anydoc doesn't say where a slide ends, so it is given a deck of each slide alone."""
    package = Package(file)
    styles = _Styles(package)
    content = package.xml("content.xml")
    _rewrite(content, styles, file)
    [deck] = content.findall("{*}body/{*}presentation")
    pages = []
    for slide in deck.findall("{*}page"):
        file.show_progress()
        deck[:] = [slide]
        is_hidden = styles.of(slide).get("visibility") == "hidden"
        file.notes.leave_out("hidden slides", is_hidden)
        pages.append("" if is_hidden else office.convert(package.zipped(), "odp", file))
    return Text.of_pages(pages, package.title(), slides=True)


class _Styles:
    def __init__(self, package: Package) -> None:
        parts = [package.xml("styles.xml"), package.xml("content.xml")]
        self._by_name = {attribute(style, "name"): style for part in parts for style in part.iter("{*}style")}
        self._inherited: dict[str, dict[str, str]] = {}

    def of(self, element: Element) -> dict[str, str]:
        """The settings of its style and of that one's ancestors, by name."""
        name = attribute(element, "style-name")
        if name not in self._inherited:
            settings: dict[str, str] = {}
            style = self._by_name.get(name)
            for _ in range(_LONGEST_STYLE_CHAIN):
                if style is not None:
                    own = {etree.QName(key).localname: str(value) for group in style for key, value in group.items()}
                    settings = own | settings
                    style = self._by_name.get(attribute(style, "parent-style-name"))
            self._inherited[name] = settings
        return self._inherited[name]


def _rewrite(root: Element, styles: _Styles, file: File) -> None:
    """Turns into plain characters all that anydoc would lose, and removes what it would wrongly keep."""
    comments = root.findall(".//{*}annotation")
    file.notes.leave_out("comments", len(comments))
    for element in [*comments, *root.iter(*_UNSEEN)]:
        remove(element)
    for element in list(root.iter("{*}section", "{*}p", "{*}h", "{*}span")):
        settings = styles.of(element)
        if "none" in (settings.get("display"), attribute(element, "display")):
            file.notes.leave_out("pieces of hidden text", bool(text_of(element).strip()))
            remove(element)
        elif element.text:
            element.text = _as_shown(element.text, settings)


def _as_shown(text: str, settings: dict[str, str]) -> str:
    text = in_font(text, settings.get("font-name", ""))
    position = settings.get("text-position", "")
    if re.match(r"super|0*[1-9]", position):
        return raised(text)
    return lowered(text) if re.match(r"sub|-0*[1-9]", position) else text
