"""Tables without a text column, and workbooks."""

import datetime
import json

import openpyxl
import pytest

from msa_server.files.corpus import Corpus
from msa_server.files.rows.number_formats import shown
from tests.support.files import FILES, read_all, saved, write

ROWS = ["product: Kettle\nprice: 29,50", "product: Toaster, steel\nprice: 007"]
SAME_ROWS = {
    "plain.csv": 'product,price\nKettle,"29,50"\n"Toaster, steel",007\n',
    "semicolons.csv": "product;price\r\nKettle;29,50\r\n;\r\nToaster, steel;007;\r\n",
    "declared.csv": "sep=|\nproduct|price\nKettle|29,50\nproduct|price\nToaster, steel|007",
    "titled.csv": "Prices, in euros;\n\nproduct;price\nKettle;29,50\nToaster, steel;007",
    "tabs.xls": "product\tprice\nKettle\t29,50\nToaster, steel\t007\n".encode("utf-16"),
    "rows.jsonl": '{"product": "Kettle", "price": "29,50"}\n{"product": "Toaster, steel", "price": "007", "x": null}',
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_each_row_is_its_columns_and_values(name, tmp_path):
    documents, problems, _ = read_all(tmp_path / name, SAME_ROWS[name])
    assert ([document.text for document in documents], problems) == (ROWS, "")
    assert [document.id for document in documents] == [f"{name}#0", f"{name}#1"]
    assert documents[0].title == ("Prices, in euros" if name == "titled.csv" else "")


@pytest.mark.parametrize(
    ("table", "first"),
    [
        ("field,type\nremark,text\nsize,integer", "field: remark\ntype: text"),
        ("field,type\nsize,integer\n\nremark,text\nday,date", "field: size\ntype: integer"),
        ("word\ncat\ntext\ndog", "word: cat"),
        ("Kettle,29.50\nToaster,41.00", "column 1: Kettle\ncolumn 2: 29.50"),
        ("1,text\n2,integer", "column 1: 1\ncolumn 2: text"),
        ("Region,2023,2024\nNorth,5,7", "Region: North\n2023: 5\n2024: 7"),
        (",North,South\nBolts,1,2", "column 1: Bolts\nNorth: 1\nSouth: 2"),
        ("Exported by,Ann\n\nname,size,count\nbolt,M4,3", "name: bolt\nsize: M4\ncount: 3"),
        ("Exported by,Ann\n\nid,text\n1,One", "One"),
        ("name,name\nAnn,Lee", "name: Ann\nname: Lee"),
        ('item,size\n"Big" pipe,5\nnut,"1,5"', 'item: "Big" pipe\nsize: 5'),
        ("My notes\ntext\nOne", "One"),
    ],
)
def test_a_data_cell_is_never_taken_for_the_header(table, first, tmp_path):
    documents, problems, _ = read_all(tmp_path / "a.csv", table)
    assert (documents[0].text, problems) == (first, "")


def test_an_export_with_only_its_header_gives_nothing_and_drops_no_rows(tmp_path):
    corpus = Corpus(write(tmp_path / "a.csv", "product,price\n"))
    assert not list(corpus) and not corpus.tables and "no rows" in corpus.notices[0]


def test_a_column_that_is_named_must_be_there_and_unused_ones_are_told(tmp_path):
    assert '"body" is missing' in read_all(tmp_path / "a.csv", "name,size\na,b", text="body")[1]
    assert "not 'team'; --metadata-column" in read_all(tmp_path / "a.csv", "id,text,team,none\n1,a,ops,")[2]
    assert read_all(tmp_path / "a.csv", "id,text,team\n1,a,ops", metadata_columns=("team",))[2] == ""


def test_two_tables_that_number_their_rows_alike_are_both_kept(tmp_path):
    read_all(tmp_path / "in/a.csv", "id,name\n1,Ann\n1,Bo\n,Cy")
    read_all(tmp_path / "in/b.json", json.dumps([{"id": 1, "home": {"town": "Tarn", "tags": ["a", "b"]}}]))
    documents, problems, _ = read_all(tmp_path / "in")
    assert [document.id for document in documents] == ["in/a.csv#1", "in/a.csv#1#row", "in/a.csv#2", "in/b.json#1"]
    assert (documents[3].text, problems) == ("id: 1\nhome.town: Tarn\nhome.tags: a\nhome.tags: b", "")


@pytest.mark.parametrize("kind", ["xlsx", "xls", "ods"])
def test_one_workbook_reads_the_same_in_every_format(kind):
    documents, _, notices = read_all(FILES / f"saved-as/stock.{kind}")
    assert [document.id.partition("#")[2] for document in documents] == ["Stock!5", "Stock!7", "Stock!10", "Two!1"]
    tractor, plough, second_table, _ = documents
    assert (tractor.title, tractor.sheet) == ("Price list", "Stock")
    assert tractor.text.endswith("\nRate: 7.5%\nZip: 00501\nCost: $1,234.50\nOk: TRUE\nSum: 2469")
    assert plough.text == "Item: Plough\nDate: 1 Mar 2024 9:30\nRate: 0.1\nZip: 007\nCost: -3\nOk: FALSE\nSum: 0.3"
    assert second_table.text == "Name: x\ny\nQty: 123456789012345"
    for left_out in ("comments (1)", "hidden or filtered rows (1)", "hidden sheets (1)"):
        assert left_out in notices


def test_merged_cells_fill_their_places_and_what_is_missing_is_told(tmp_path):
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    for row in (["Town", "Q1", None, "Cost"], [None, "In", "Out"], ["Tarn", 1, 2, 9], [None, 3, "=B4*2", 9]):
        sheet.append(row)
    for area in ("A1:A2", "B1:C1", "A3:A4"):
        sheet.merge_cells(area)
    sheet.column_dimensions["D"].hidden = True
    documents, _, notices = read_all(tmp_path / "a.xlsx", saved(workbook.save))
    assert [document.text for document in documents] == ["Town: Tarn\nQ1 In: 1\nQ1 Out: 2", "Town: Tarn\nQ1 In: 3"]
    assert "saved without a result (1)" in notices and "hidden columns (3)" in notices


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (0.075, "0.00%", "7.50%"),
        (2.675, "0.00", "2.68"),
        (-1234.5, "#,##0.00 [$€-407];[Red]-#,##0.00 [$€-407]", "-1,234.50 €"),
        (-5, "0;[Red]0", "-5"),
        (-5, '_("$"* #,##0_);_("$"* \\(#,##0\\);_("$"* "-"_)', "$(5)"),
        (0, '0;-0;"none"', "none"),
        (1500000, '0.0,," M"', "1.5 M"),
        (5551234, "000-0000", "555-1234"),
        (12345.678, "0.00E+00", "1.23E+04"),
        (1.75, "# ?/?", "1 3/4"),
        (12, 'General" kg"', "12 kg"),
        (1.5, "#.##", "1.5"),
        (datetime.datetime(2024, 3, 5), "mm-dd-yy", "2024-03-05"),
        (datetime.datetime(2024, 3, 5), "DD/MM/YYYY", "05/03/2024"),
        (datetime.datetime(2024, 3, 5, 14, 7), '[$-409]dddd, mmmm d" at "h:mm AM/PM;@', "Tuesday, March 5 at 2:07 PM"),
        (datetime.time(0, 7, 9), "mm:ss", "07:09"),
        (datetime.timedelta(hours=30, minutes=5), "[h]:mm", "30:05"),
    ],
)
def test_a_value_reads_as_its_format_shows_it(value, number_format, expected):
    assert shown(value, number_format) == expected
