"""PDF files, page by page."""

import pypdfium2
from pypdfium2 import raw

from msa_core.errors import InvalidArgument
from msa_server import limits
from msa_server.files.documents import ocr
from msa_server.files.documents.lines import Line
from msa_server.files.documents.page_layout import texts_of
from msa_server.files.documents.pdf_forms import add_typed_text
from msa_server.files.documents.pdf_glyphs import lines_of
from msa_server.files.documents.pdf_rules import Rules
from msa_server.files.documents.text import Text
from msa_server.files.opening import File

# A page is a scan if pictures cover this share of it, and it has no more text than stamps and captions have.
_SCAN_COVERAGE = 0.5
_SCAN_CHARACTERS = 600
# A smaller picture is a logo or a rule, and not worth a word.
_PICTURE_COVERAGE = 0.02
# A page without text that has so many paths has had its letters turned into outlines.
_OUTLINE_PATHS = 50
_PAGES_NAMED = 8


def read(file: File) -> Text:
    try:
        document = pypdfium2.PdfDocument(file.data)
    except pypdfium2.PdfiumError as error:
        if error.err_code == raw.FPDF_ERR_PASSWORD:
            raise InvalidArgument(f"{file.name} is locked with a password") from None
        raise
    try:
        return _read(document, file)
    finally:
        document.close()


def _read(document: pypdfium2.PdfDocument, file: File) -> Text:
    document.init_forms()
    file.notes.leave_out("attached files", document.count_attachments())
    pages = []
    scans = []
    no_ocr = ocr.why_not(file.reading)
    characters = 0
    for number, page in enumerate(document, 1):
        lines, is_scan = _lines(page, file)
        if is_scan:
            scans.append(number)
            lines = lines if no_ocr else _recognised(page, lines, file)
        add_typed_text(document, page, lines, file.notes)
        page.close()
        pages.append(lines)
        characters += sum(len(line.text) for line in lines)
        if characters > limits.DOCUMENT_BYTES:
            raise InvalidArgument(f"{file.name} has more text than a document's limit of {limits.DOCUMENT_BYTES} bytes")
        file.show_progress()

    if scans and not any(pages):
        raise InvalidArgument(f"{file.name} has no text, so it is probably a scan, and {no_ocr or 'OCR found none'}")
    if scans and no_ocr:
        named = ", ".join(map(str, scans[:_PAGES_NAMED])) + (", …" if len(scans) > _PAGES_NAMED else "")
        file.notes.leave_out("pages that are scans or mostly picture", len(scans))
        file.notes.remark(f"those are page {named}, and {no_ocr}")
    return Text.of_pages(texts_of(pages), _title(document))


def _lines(page: pypdfium2.PdfPage, file: File) -> tuple[list[Line], bool]:
    """Also whether the page has more to show than its text gives."""
    width, height = page.get_size()
    coverages = []
    paths = 0
    for each in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_PATH]):
        if each.type == raw.FPDF_PAGEOBJ_PATH:
            paths += 1
        else:
            coverages.append(_area(each) / (width * height or 1))
    is_picture = sum(coverages) >= _SCAN_COVERAGE

    # Over a picture, invisible text is what an earlier OCR found in it. Anywhere else it is hidden.
    lines, invisible = lines_of(page, Rules(page), with_invisible=bool(coverages))
    if not coverages:
        file.notes.leave_out("characters of hidden text", invisible)
    text = "".join(line.text for line in lines)
    # Some fonts don't say which characters they draw.
    if sum(not character.isprintable() or character == "\ufffd" for character in text) > len(text) / 3:
        return [], True
    file.notes.leave_out("unreadable characters", text.count("\ufffd"))
    if is_picture and invisible:
        return lines, False
    if (is_picture and len(text) < _SCAN_CHARACTERS) or (not text and (coverages or paths >= _OUTLINE_PATHS)):
        return lines, True
    file.notes.leave_out("pictures", sum(coverage >= _PICTURE_COVERAGE for coverage in coverages))
    return lines, False


def _area(picture: pypdfium2.PdfObject) -> float:
    """On the page, through the forms that it may be drawn within."""
    area = 1.0
    drawn = picture
    while drawn:
        matrix = drawn.get_matrix()
        area *= abs(matrix.a * matrix.d - matrix.b * matrix.c)
        drawn = drawn.container
    return area


def _recognised(page: pypdfium2.PdfPage, printed: list[Line], file: File) -> list[Line]:
    """The page as it is drawn, with its printed text. If that is all there is, the exact text is kept."""
    file.make_room(ocr.MEMORY_BYTES)
    bitmap = page.render(scale=ocr.PIXELS / max(page.get_size()), may_draw_forms=False, draw_annots=False)
    lines = ocr.lines_in(bitmap.to_pil())
    if _letters(lines) <= 1.1 * _letters(printed):
        file.notes.leave_out("pictures")
        return printed
    file.notes.remark(ocr.REMARK)
    return lines


def _letters(lines: list[Line]) -> int:
    return sum(character.isalnum() for line in lines for character in line.text)


def _title(document: pypdfium2.PdfDocument) -> str:
    try:
        title = str(document.get_metadata_value("Title"))
    except UnicodeError:
        return ""
    return "" if title.lower() in ("untitled", "(anonymous)") else title
