"""Files that are one document each, by kind."""

import contextlib
import logging
import re
import zipfile
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from msa_core.errors import InvalidArgument, MsaError, describe
from msa_core.proto import api
from msa_server.files.decoding import read_text
from msa_server.files.opening import File
from msa_server.limits import require_unpacked

log = logging.getLogger(__name__)

_TITLE_CHARACTERS = 300
_HTML_UNSEEN = ("script", "style", "template", "title", "svg")
_HTML_GAPS = {
    **dict.fromkeys(("p", "pre", "blockquote", "table", "ul", "ol", "dl", "section", "article", "hr"), "\n\n"),
    **dict.fromkeys(("h1", "h2", "h3", "h4", "h5", "h6", "header", "footer", "nav", "aside", "main"), "\n\n"),
    **dict.fromkeys(("br", "div", "li", "dt", "dd", "tr", "caption", "figcaption", "summary", "option"), "\n"),
    **dict.fromkeys(("td", "th"), " "),
}


def read_plain(file: File) -> api.Document:
    return api.Document(text=read_text(file))


def read_html(file: File) -> api.Document:
    from bs4 import BeautifulSoup
    from bs4.dammit import EncodingDetector
    from bs4.element import NavigableString, Tag

    markup = read_text(file, EncodingDetector.find_declared_encoding(file.head(4096), is_html=True))
    with _parsing(file, "HTML"):
        soup = BeautifulSoup(markup, "html.parser")
    parts: list[str] = []
    gap = ""
    # Each entry is an element, or the gap that closes one, and whether it lies within <pre>.
    pending: list[tuple[object, bool]] = [(soup, False)]
    while pending:
        element, verbatim = pending.pop()
        if isinstance(element, Tag) and element.name not in _HTML_UNSEEN:
            edge = (_HTML_GAPS.get(element.name, ""), False)
            pending += [edge, *((child, verbatim or element.name == "pre") for child in element.contents[::-1]), edge]
        elif type(element) is str:
            gap = max(gap, element, key=_breadth)
        elif type(element) is NavigableString:  # Not its subclasses, such as comments.
            text = element.strip("\n") if verbatim else re.sub(r"[ \t\n\f]+", " ", element)
            if text.startswith(" ") and not verbatim:
                gap, text = gap or " ", text[1:]
            if text:
                parts += [gap, text if verbatim else text.removesuffix(" ")]
                gap = " " if text.endswith(" ") and not verbatim else ""
    return api.Document(text="".join(parts[1:]), title=_title(soup.title and soup.title.get_text()))


def read_pdf(file: File) -> api.Document:
    from pypdf import PdfReader

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # It warns of every flaw that it works around.
    with _parsing(file, "PDF"):
        reader = PdfReader(file.data)
        if reader.is_encrypted and not reader.decrypt(""):
            raise InvalidArgument(f"{file.name} is locked with a password")
        pages = [_valid(page.extract_text()).strip() for page in reader.pages]
        title = reader.metadata and reader.metadata.title
    if not any(pages):
        raise InvalidArgument(f"{file.name} has no text, so it is probably a scan; run OCR on it first")
    if blank := [number for number, page in enumerate(pages, 1) if not page]:
        log.warning(
            "%d of the %d pages of %s have no text, the first page %d", len(blank), len(pages), file.name, blank[0]
        )
    pages = [page and page + "\n\n" for page in pages]
    return api.Document(
        text="".join(pages), title=_title(title), page_starts=accumulate(map(len, pages[:-1]), initial=0)
    )


def read_docx(file: File) -> api.Document:
    import docx

    with _parsing(file, "DOCX"):
        require_unpacked(file.name, sum(part.file_size for part in zipfile.ZipFile(file.data).infolist()), file.size())
        document = docx.Document(file.data)
        return api.Document(text=_docx_text(document.element.body), title=_title(document.core_properties.title))


def _docx_text(body: Any) -> str:
    """Walks the XML, since python-docx's own views leave out tracked insertions and content controls."""

    def tag(element: Any) -> str:
        return str(element.tag).rpartition("}")[2]

    def text_of(element: Any) -> str:
        match name := tag(element):
            case "t":
                return str(element.text or "")
            case "tab" | "br" | "cr" | "noBreakHyphen":
                return {"tab": "\t", "noBreakHyphen": "-"}.get(name, "\n")
            case "pPr" | "Fallback" | "moveFrom":  # Tab stops, and second copies of text.
                return ""
        inner = "".join(map(text_of, element))
        if name in ("tc", "tr"):
            return " ".join(inner.split()) + " | " if name == "tc" else inner.removesuffix(" | ") + "\n"
        return inner.rstrip() + "\n\n" if name in ("p", "tbl") and inner.strip() else inner

    return text_of(body).strip()


@contextlib.contextmanager
def _parsing(file: File, kind: str) -> Iterator[None]:
    try:
        yield
    except MsaError:
        raise
    except Exception as error:  # These parsers raise nearly anything on a damaged file.
        raise InvalidArgument(f"{file.name} isn't a readable {kind} file: {describe(error)[:200]}") from None


def _breadth(gap: str) -> int:
    return ("", " ", "\n", "\n\n").index(gap)


def _title(title: object) -> str:
    return " ".join(_valid(title).split())[:_TITLE_CHARACTERS] if isinstance(title, str) else ""


def _valid(text: str) -> str:
    """A PDF's font tables can yield halves of surrogate pairs."""
    return text.encode(errors="replace").decode()


DOCUMENT_READERS: dict[str, Callable[[File], api.Document]] = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".mdx", ".rst"), read_plain),
    **dict.fromkeys((".html", ".htm", ".xhtml"), read_html),
    ".pdf": read_pdf,
    ".docx": read_docx,
}
