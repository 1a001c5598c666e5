"""Records from the visible sheets of an Excel workbook, with their values as shown."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import openpyxl
import xlrd
from lxml import etree
from openpyxl.utils import range_boundaries

from msa_server.files.notes import Notes
from msa_server.files.opening import File
from msa_server.files.package import Package, attribute
from msa_server.files.rows.grid import Row, records_of
from msa_server.files.rows.merging import Area, MergedCells
from msa_server.files.rows.number_formats import shown
from msa_server.files.rows.record import Record

_TRUE = ("1", "true")
_MOST_COLUMNS = 16_384
_DRAWN = {"xl/media/": "pictures", "xl/charts/chart": "charts"}


@dataclass
class _Layout:
    """What a sheet says of its cells, apart from their values."""

    merged: MergedCells = field(default_factory=MergedCells)
    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: set[int] = field(default_factory=set)

    def visible(self, number: int, cells: list[str], notes: Notes) -> Iterator[Row]:
        """The row, unless it is hidden."""
        self.merged.fill(number, cells)
        if number in self.hidden_rows:
            notes.leave_out("hidden or filtered rows", any(cells))
            return
        for column in self.hidden_columns.intersection(range(len(cells))) if self.hidden_columns else ():
            notes.leave_out("cells of hidden columns", bool(cells[column]))
            cells[column] = ""
        yield Row(number, cells)


def read_xlsx(file: File) -> Iterator[Record]:
    package = Package(file)
    for opening, things in _DRAWN.items():
        file.notes.leave_out(things, sum(name.startswith(opening) for name in package.names))
    workbook_part = package.main_part()
    links = package.relationships(workbook_part)
    sheets = package.xml(workbook_part).iter("{*}sheet")
    parts = {attribute(sheet, "name"): links[attribute(sheet, "id")].part for sheet in sheets}
    workbook = openpyxl.load_workbook(file.data, read_only=True, data_only=True, keep_links=False)
    for sheet in workbook.worksheets:
        if sheet.sheet_state != "visible":
            file.notes.leave_out("hidden sheets")
            continue
        layout = _layout_of(package, parts[sheet.title], file)
        yield from records_of(_xlsx_rows(sheet, layout, file), file, sheet.title)


def _xlsx_rows(sheet: Any, layout: _Layout, file: File) -> Iterator[Row]:
    # Some programs declare a wrong size, which would cut the sheet short.
    sheet.reset_dimensions()
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = ["" if cell.value is None else shown(cell.value, cell.number_format) for cell in row]
        yield from layout.visible(number, cells, file.notes)
        file.show_progress()


def _layout_of(package: Package, part: str, file: File) -> _Layout:
    """openpyxl gives none of this while it streams, and the merged cells come after all the rows."""
    layout = _Layout()
    number = 0
    with package.open(part) as markup:
        tags = ("{*}row", "{*}col", "{*}mergeCell")
        for _, element in etree.iterparse(markup, tag=tags, resolve_entities=False):
            is_hidden = element.get("hidden") in _TRUE
            if element.tag.endswith("row"):
                number = int(element.get("r", number + 1))
                if is_hidden:
                    layout.hidden_rows.add(number)
                cells = [formula.getparent() for formula in element.iter("{*}f")]
                unworked = sum(not cell.findtext("{*}v") and cell.get("t") != "str" for cell in cells)
                file.notes.leave_out("formulas that were saved without a result", unworked)
            elif element.tag.endswith("mergeCell"):
                left, top, right, bottom = range_boundaries(element.get("ref"))
                layout.merged.add(Area(range(top, bottom + 1), range(left - 1, right)))
            elif is_hidden:
                last = min(int(element.get("max")), _MOST_COLUMNS)
                layout.hidden_columns.update(range(int(element.get("min")) - 1, last))
            element.clear()
            file.show_progress()
    for comments in package.related(part, "comments"):
        file.notes.leave_out("comments", len(package.xml(comments).findall(".//{*}comment")))
    for drawing in package.related(part, "drawing"):
        file.notes.leave_out("text boxes", len(re.findall(rb"<(?:\w+:)?txBody>", package.read(drawing))))
    return layout


def read_xls(file: File) -> Iterator[Record]:
    workbook = xlrd.open_workbook(file_contents=file.data.read(), formatting_info=True, ragged_rows=True)
    for sheet in workbook.sheets():
        if sheet.visibility:
            file.notes.leave_out("hidden sheets")
            continue
        file.notes.leave_out("comments", len(sheet.cell_note_map))
        yield from records_of(_xls_rows(workbook, sheet, file), file, sheet.name)


def _xls_rows(workbook: Any, sheet: Any, file: File) -> Iterator[Row]:
    areas = (Area(range(top + 1, end + 1), range(left, right)) for top, end, left, right in sheet.merged_cells)
    layout = _Layout(
        MergedCells(areas),
        hidden_rows={index + 1 for index, row in sheet.rowinfo_map.items() if row.hidden},
        hidden_columns={index for index, column in sheet.colinfo_map.items() if column.hidden},
    )
    for number, row in enumerate(sheet.get_rows(), 1):
        yield from layout.visible(number, [_xls_cell(workbook, cell) for cell in row], file.notes)


def _xls_cell(workbook: Any, cell: Any) -> str:
    number_format = workbook.format_map[workbook.xf_list[cell.xf_index].format_key].format_str or "General"
    match cell.ctype:
        case xlrd.XL_CELL_DATE:
            return shown(xlrd.xldate_as_datetime(cell.value, workbook.datemode), number_format)
        case xlrd.XL_CELL_BOOLEAN:
            return shown(bool(cell.value), number_format)
        case xlrd.XL_CELL_ERROR:
            return str(xlrd.error_text_from_code[cell.value])
    return shown(cell.value, number_format)
