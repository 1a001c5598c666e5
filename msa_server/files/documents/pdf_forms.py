"""What was typed onto a PDF's page: the values of its form, and text boxes."""

import ctypes
from collections.abc import Callable
from typing import Any

import pypdfium2
from pypdfium2 import raw

from msa_server.files.documents.lines import Fragment, Line
from msa_server.files.documents.text import TICKED, UNTICKED
from msa_server.files.notes import Notes

_BOXES = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_TYPED = (raw.FPDF_FORMFIELD_TEXTFIELD, raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)
_PASSWORD_FLAG = 1 << 13
_FONT_SIZE = 10


def add_typed_text(document: pypdfium2.PdfDocument, page: pypdfium2.PdfPage, lines: list[Line], notes: Notes) -> None:
    """A value joins the line that it stands on. One that has no words beside it gets its field's name."""
    form = document.formenv.raw if document.formenv else None
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        name = value = ""
        if kind == raw.FPDF_ANNOT_WIDGET and form:
            name, value = _field(form, annotation)
        elif kind == raw.FPDF_ANNOT_FREETEXT:
            value = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
        elif kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP):
            notes.leave_out("comments", bool(_string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")))
        if value and not raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_HIDDEN:
            box = raw.FS_RECTF()
            raw.FPDFAnnot_GetRect(annotation, box)
            _place(name, value, box, lines)
        raw.FPDFPage_CloseAnnot(annotation)


def _field(form: Any, widget: Any) -> tuple[str, str]:
    kind = raw.FPDFAnnot_GetFormFieldType(form, widget)
    name = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget)
    name = name or _string(raw.FPDFAnnot_GetFormFieldName, form, widget)
    if kind in _BOXES:
        return name, TICKED if raw.FPDFAnnot_IsChecked(form, widget) else UNTICKED
    if kind not in _TYPED or raw.FPDFAnnot_GetFormFieldFlags(form, widget) & _PASSWORD_FLAG:
        return name, ""
    # A list stores a code for its choice, and shows a label.
    options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
    chosen = [index for index in options if raw.FPDFAnnot_IsOptionSelected(form, widget, index)]
    labels = ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, widget, index) for index in chosen)
    return name, labels or _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)


def _place(name: str, value: str, box: Any, lines: list[Line]) -> None:
    bottom, top = sorted((box.bottom, box.top))
    beside = [line for line in lines if bottom - 0.3 * line.size <= line.baseline <= top - 0.3 * line.size]
    if beside:
        line = max(beside, key=lambda line: line.baseline)
        line.gather([Fragment(value, box.left, box.right, line.fragments[-1].order)])
        return
    baseline = top - _FONT_SIZE
    index = next((index for index, line in enumerate(lines) if line.baseline < baseline), len(lines))
    lines.insert(
        index, Line([Fragment(f"{name}: {value}" if name else value, box.left, box.right, 0)], baseline, _FONT_SIZE)
    )


def _string(read: Callable[..., int], *arguments: Any) -> str:
    """PDFium's functions give the size that they need, and then fill a buffer with UTF-16."""
    size = read(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    read(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return " ".join(buffer.raw.decode("utf-16-le", "replace").rstrip("\0").split())
