"""Web pages. markdownify writes the text, once the page has been made to hold only what a browser shows."""

import re
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import css_inline
from bs4 import BeautifulSoup, Tag
from bs4.element import NavigableString
from markdownify import ATX, MarkdownConverter

from msa_server.files.decoding import read_text
from msa_server.files.documents import text as markdown
from msa_server.files.documents.symbols import in_font
from msa_server.files.documents.text import Text
from msa_server.files.notes import Notes
from msa_server.files.opening import File

_UNSEEN = ["head", "script", "style", "template", "iframe", "object", "datalist", "rp", "annotation", "annotation-xml"]
# Elements that begin a new line, though markdownify doesn't know it.
_BLOCKS = re.compile(
    "^(address|aside|center|details|dialog|fieldset|figure|footer|form|header|hgroup|legend|main|menu|nav|summary)$"
)
_HIDDEN = re.compile(r"(?<![-\w])(display\s*:\s*none|visibility\s*:\s*(hidden|collapse)|mso-hide\s*:\s*all)", re.I)
# What a style makes an element the same as.
_STYLED_AS = {
    "sup": re.compile(r"vertical-align\s*:\s*super|(?<![-\w])(top\s*:\s*-|bottom\s*:\s*)0?\.[3-6]\d*em", re.I),
    "sub": re.compile(r"vertical-align\s*:\s*sub|(?<![-\w])(top\s*:\s*|bottom\s*:\s*-)0?\.[2-4]\d*em", re.I),
    "del": re.compile(r"text-decoration(-line)?\s*:[^;]*line-through", re.I),
    "div": re.compile(r"(?<![-\w])display\s*:\s*(block|flex|grid|table|list-item)", re.I),
}
_FONT = re.compile(r"font-family\s*:[\s'\"]*([^,;'\"]+)", re.I)
_SPACED = re.compile(r"(?<![-\w])display\s*:\s*inline-(block|flex)", re.I)
# XHTML may close any element in its opening tag, which an HTML parser takes for one that never ends.
_SELF_CLOSED = re.compile(r"<(?!br\b)([a-zA-Z][\w:-]*+)([^<>]*)/>")
# What comes before each child of these elements of MathML. A bracket closes the last.
_FORMULAS = {
    "mfrac": ("(", ")/("),
    "msup": ("", "^("),
    "msub": ("", "_("),
    "msubsup": ("", "_(", ")^("),
    "msqrt": ("√(",),
    "mroot": ("(", ")^(1/"),
}
_TAG = re.compile(r"<(/?)([a-z][\w:-]*)")
_SCRIPT = re.compile(r"<script.*?</script>|<!--.*?-->", re.DOTALL)
_VOID = ("area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "param", "source", "track", "wbr")
_DEEPEST = 2000
_DECORATION = ["a", "b", "strong", "em", "i", "hr", "video"]
_MOST_SPANNED = 1000
# Spans could make a small page's table enormous.
_MOST_CELLS = 2_000_000


def read(file: File) -> Text:
    return convert(read_text(file), file.notes)


def convert(markup: str, notes: Notes, style_sheet: str = "") -> Text:
    """Nothing that the page links to is fetched."""
    markup = _SELF_CLOSED.sub(r"<\1\2></\1>", markup)
    markup = css_inline.inline(markup, load_remote_stylesheets=False, extra_css=style_sheet or None)
    _require_shallow(_SCRIPT.sub("", markup))
    page = BeautifulSoup(markup, "html.parser")
    title = page.select_one("head title")
    title_text = title.get_text() if title else ""
    _remove_unseen(page, notes)
    for element in page.find_all(True):
        _normalise(element)
    converter = _Converter(
        heading_style=ATX,
        strip=_DECORATION,
        escape_asterisks=False,
        escape_underscores=False,
        wrap=True,
        wrap_width=None,
    )
    return Text(_tidied(converter.convert_soup(page)), title_text)


def _require_shallow(markup: str) -> None:
    """For well-formed markup. Building its tree takes time for each element in proportion to its depth."""
    steps = (-1 if closes else 1 for closes, name in _TAG.findall(markup) if name not in _VOID)
    if max(accumulate(steps), default=0) > _DEEPEST:
        raise RecursionError


def _tidied(text: str) -> str:
    """Without doubled spaces, except in code, and without doubled blank lines."""
    pieces = text.split("```")
    pieces[::2] = [re.sub(r"(?<=[^\s|]) {2,}", " ", piece) for piece in pieces[::2]]
    lines = "\n".join(line.rstrip() for line in "```".join(pieces).split("\n"))
    return re.sub(r"\n{3,}", "\n\n", lines).strip()


def _remove_unseen(page: BeautifulSoup, notes: Notes) -> None:
    for element in page.find_all(True):
        # A page may hide its whole body until a script shows it.
        if element.decomposed or element.name in ("html", "body"):
            continue
        if element.name in _UNSEEN:
            element.decompose()
        elif element.has_attr("hidden") or _HIDDEN.search(str(element.get("style", ""))):
            notes.leave_out("pieces of hidden text", bool(element.get_text().strip()))
            # A cell's place stays, or the columns after it would shift.
            element.clear(decompose=True)
            if element.name not in ("td", "th"):
                element.decompose()
        elif element.name in ("img", "svg", "canvas"):
            notes.leave_out("pictures")
            element.clear(decompose=True)


def _normalise(element: Tag) -> None:
    """Gives the element the name of what it looks like."""
    style = str(element.get("style", ""))
    font = _FONT.search(style)
    if isinstance(element.string, NavigableString) and (font or element.has_attr("face")):
        element.string.replace_with(
            in_font(element.string, font[1].strip() if font else str(element["face"]).partition(",")[0])
        )
    if element.name in ("strike", "s"):
        element.name = "del"
    elif _BLOCKS.match(element.name):
        element.name = "div"
    elif style and element.name in ("span", "a", "b", "i", "em", "strong", "small", "font", "label"):
        element.name = next((name for name, look in _STYLED_AS.items() if look.search(style)), element.name)
    elif style and _STYLED_AS["del"].search(style) and element.string:
        element.string = markdown.struck(element.string)
    if element.name in ("button", "label") or _SPACED.search(style):
        element.insert_before(" ")
        element.insert_after(" ")
    if element.name == "table" and _is_layout(element):
        for part in [element, *_rows(element), *(cell for row in _rows(element) for cell in _cells(row))]:
            part.name = "div"
    if element.name == "ol":
        _number_items(element)
    if element.name in _FORMULAS:
        _spell_formula(element, _FORMULAS[element.name])


def _spell_formula(element: Tag, signs: tuple[str, ...]) -> None:
    for sign, part in zip(signs, element.find_all(True, recursive=False), strict=False):
        part.insert_before(sign)
    element.append(")")


def _number_items(ordered: Tag) -> None:
    items = ordered.find_all("li", recursive=False)
    step = -1 if ordered.has_attr("reversed") else 1
    number = _integer(ordered, "start", len(items) if step < 0 else 1)
    for item in items:
        number = _integer(item, "value", number)
        item["data-marker"] = markdown.list_marker(number, str(ordered.get("type", "1")))
        number += step


def _integer(element: Tag, name: str, default: int) -> int:
    match = re.match(r"\s*-?\d{1,9}", str(element.get(name, "")))
    return int(match[0]) if match else default


def _written(write: Callable[[Tag, str], str]) -> Any:
    """A method for markdownify, which gives each element with its content already converted."""
    return lambda _, element, text, parent_tags: write(element, text)


def _control(element: Tag, _: str) -> str:
    kind = str(element.get("type", "text")).lower()
    if kind in ("checkbox", "radio"):
        return f" {markdown.TICKED if element.has_attr('checked') else markdown.UNTICKED} "
    return "" if kind in ("hidden", "password") else f" {element.get('value', '')} "


def _choice(element: Tag, _: str) -> str:
    chosen = element.find_all("option", selected=True) or element.find_all("option", limit=1)
    return f" {', '.join(option.get_text().strip() for option in chosen)} "


def _kept(element: Tag, text: str) -> str:
    """Leaves an element's text on it, for its parent to lay out."""
    element["data-text"] = text.strip()
    return f"\n\n{text.strip()}\n\n"


def _rows(table: Tag) -> list[Tag]:
    groups = table.find_all(["thead", "tbody", "tfoot"], recursive=False)
    return [row for group in groups for row in group.find_all("tr", recursive=False)]


def _cells(row: Tag) -> list[Tag]:
    return list(row.find_all(["td", "th"], recursive=False))


def _is_layout(table: Tag) -> bool:
    """True if it only places things on the page, as in most e-mail."""
    has_columns = any(len(_cells(row)) > 1 for row in _rows(table))
    return not has_columns or table.get("role") == "presentation" or bool(table.find(["table", "h1", "h2"]))


def _table(element: Tag, _: str) -> str:
    rows = _rows(element)
    cells = list(map(_cells, rows))
    is_header = [row.parent.name == "thead" or not row.find("td") if row.parent else False for row in rows]
    header_rows = [*is_header, False].index(False)
    caption = element.find("caption")
    return f"\n\n{caption['data-text'] if caption else ''}\n\n{markdown.table(_grid(cells), header_rows)}\n\n"


def _grid(rows: Sequence[Sequence[Tag]]) -> list[list[str]]:
    places: list[dict[int, str]] = [{} for _ in rows]
    filled = 0
    for index, cells in enumerate(rows):
        column = 0
        for cell in cells:
            while column in places[index]:
                column += 1
            columns = range(column, column + min(max(_integer(cell, "colspan", 1), 1), _MOST_SPANNED))
            covered = places[index : index + (max(_integer(cell, "rowspan", 1), 0) or len(rows))]
            filled += len(columns) * len(covered)
            if filled > _MOST_CELLS:
                raise ValueError(f"a table has more than {_MOST_CELLS:,} cells")
            for row in covered:
                row.update(dict.fromkeys(columns, str(cell["data-text"])))
    return [[row.get(column, "") for column in range(max(row, default=-1) + 1)] for row in places]


class _Converter(MarkdownConverter):
    convert_sup = _written(lambda _, text: markdown.raised(text))
    convert_sub = _written(lambda _, text: markdown.lowered(text))
    convert_del = _written(lambda _, text: markdown.struck(text))
    convert_rt = _written(lambda _, text: f"({text})")
    convert_br = _written(lambda *_: "\n")
    convert_img = _written(lambda element, _: markdown.description(str(element.get("alt", ""))))
    convert_li = _written(lambda element, text: markdown.list_item(str(element.get("data-marker", "-")), text) + "\n")
    convert_input = _written(_control)
    convert_select = _written(_choice)
    convert_td = convert_th = convert_caption = _written(_kept)
    convert_tr = _written(lambda _, text: text)
    convert_table = _written(_table)
