import pytest

from tests.support.files import FILES, SCAN, pdf, pdf_of, placed, read_all, read_one

LEFT = [
    "The lighthouse on the western cape was",
    "built from granite that came by barge",
    "from a quarry up the coast.",
]
RIGHT = ["The bakery beside the chapel opens", "before dawn and sells rye loaves to", "the crews of the fishing boats."]


def lines(texts, x=72, top=700, pitch=14):
    return [placed(text, x, top - pitch * index) for index, text in enumerate(texts)]


def text_of(tmp_path, *pages, **settings):
    return read_one(tmp_path / "a.pdf", pdf_of(*map("".join, pages), **settings), ocr=False)[0]


def test_pages_keep_their_numbers_and_scans_are_reported(tmp_path):
    [document], _, notices = read_all(tmp_path / "a.pdf", pdf("One.", "", "Three."), ocr=False)
    assert (document.text, document.page_starts) == ("One.\n\nThree.\n\n", [0, 6, 6])
    assert "mostly picture (1); those are page 2, and OCR is turned off" in notices
    assert "probably a scan, and OCR is turned off" in read_all(tmp_path / "a.pdf", pdf("", ""), ocr=False)[1]
    assert "mostly picture (1)" in read_all(FILES / "stamped.pdf", ocr=False)[2]


def test_invisible_text_is_kept_only_over_a_scan(tmp_path):
    invisible = f"3 Tr {placed('Recognised earlier.', 72, 700)} 0 Tr "
    content = pdf_of(f"{SCAN} {invisible}", invisible + placed("Shown.", 72, 600) + placed("Off the page.", 700, 600))
    text, notices = read_one(tmp_path / "a.pdf", content, ocr=False)
    assert text == "Recognised earlier.\n\nShown." and "hidden text" in notices and "picture" not in notices


@pytest.mark.parametrize("order", ["line by line", "column by column", "right to left"])
def test_columns_are_read_one_after_another_however_they_are_drawn(order, tmp_path):
    left, right = lines(LEFT), lines(RIGHT, x=320)
    drawn = {
        "line by line": [each for pair in zip(left, right, strict=True) for each in pair],
        "column by column": left + right,
        "right to left": [each for pair in zip(right, left, strict=True) for each in pair],
    }
    page = [placed("Island news of the week, in a title that spans both", 72, 740, 18), *drawn[order]]
    expected = f"# Island news of the week, in a title that spans both\n\n{' '.join(LEFT)}\n\n{' '.join(RIGHT)}"
    assert text_of(tmp_path, page) == expected


def test_a_table_keeps_its_columns_past_empty_and_wrapped_cells(tmp_path):
    rows = {700: ["Part", "Note", "Count"], 682: ["Bolts", "", "14"], 664: ["Rivets", "kept in the", "27"]}
    cells = [placed(cell, 72 + 120 * column, y) for y, row in rows.items() for column, cell in enumerate(row) if cell]
    cells.insert(-1, placed("north shed", 192, 651))
    table = "| Part | Note | Count |\n| --- | --- | --- |\n| Bolts |  | 14 |\n| Rivets | kept in the north shed | 27 |"
    assert text_of(tmp_path, [*cells, placed("After it.", 72, 620)]) == f"{table}\n\nAfter it."


def grid(xs, ys):
    level = (f"{xs[0]} {y} m {xs[-1]} {y} l" for y in ys)
    upright = (f"{x} {ys[0]} m {x} {ys[-1]} l" for x in xs)
    return f"{' '.join([*level, *upright])} S\n"


def test_a_table_with_borders_keeps_its_cells_however_they_are_filled(tmp_path):
    page = [
        grid([70, 104, 300, 340], [720, 700, 660, 640]),
        *(placed(text, x, 706) for text, x in [("Part", 80), ("Note", 190), ("Count", 304)]),
        placed("Bolts", 76, 676),
        *lines(["Kept in the north shed, and", "Counted every month"], x=106, top=684),
        "106 682 m 150 682 l S\n",
        placed("14", 324, 676),
        placed("Nuts", 76, 646),
        placed("27", 324, 646),
        placed("After it.", 72, 626),
    ]
    rows = "| Bolts | Kept in the north shed, and Counted every month | 14 |\n| Nuts |  | 27 |"
    assert text_of(tmp_path, page) == f"| Part | Note | Count |\n| --- | --- | --- |\n{rows}\n\nAfter it."


def test_a_table_that_rules_only_its_columns_keeps_its_rows_and_a_frame_is_no_table(tmp_path):
    columns = [*lines(["Item", "Rent", "Gas"], 76, 706, 20), *lines(["Sum", "900", "45"], 206, 706, 20)]
    table = "| Item | Sum |\n| --- | --- |\n| Rent | 900 |\n| Gas | 45 |"
    assert text_of(tmp_path, [grid([70, 200, 300], [720, 700, 650]), *columns]) == table
    assert text_of(tmp_path, [grid([60, 500], [720, 600]), *lines(LEFT)]) == " ".join(LEFT)


def test_a_page_that_a_browser_printed_keeps_its_columns_tables_and_right_to_left_text():
    text, _ = read_one(FILES / "saved-as/printed.pdf")
    for expected in (
        "The maintenance cost 10⁶ crowns¹.\n\n## Bakery",
        "kept in one family for five generations.",
        "| Rivets |  | 1,270 |\n| Long pins for hinges | In the drawer. | 3 |\n\nMiddle:",
        "on duty that week. | 14 |\n| Rivets | None | 27 |",
        "| A | North | South |\n| --- | --- | --- |\n| Bolts | 12 | 14 |",
        "שלום עולם, זה מבחן 123",
        "مرحبا بالعالم",
    ):
        assert expected in text


def test_a_running_header_is_kept_once_and_page_numbers_never(tmp_path):
    def page(number):
        body = lines([f"Pump {number} was serviced", "and it runs well."], top=760)
        return [placed("Acme manual, revision F", 72, 810, 9), *body, placed(f"Page {number} of 4", 280, 30, 9)]

    bodies = [f"Pump {number} was serviced and it runs well." for number in range(1, 5)]
    assert text_of(tmp_path, *map(page, range(1, 5))) == "\n\n".join(["Acme manual, revision F", *bodies])


@pytest.mark.parametrize(
    ("above", "below", "joined"),
    [
        ("the in-", "spection is due", "the inspection is due"),
        ("a two-", "stroke engine", "a two-stroke engine"),
        ("a state-of-", "the-art pump", "a state-of-the-art pump"),
        ("pages 10-", "20 of it", "pages 10-20 of it"),
        ("the Anglo-", "French pact", "the Anglo-French pact"),
        ("one ship-owner met a ship-", "owner today", "one ship-owner met a ship-owner today"),
    ],
)
def test_a_hyphen_at_a_lines_end_goes_unless_it_belongs_to_the_word(above, below, joined, tmp_path):
    assert text_of(tmp_path, lines([above, below])) == joined


def test_headings_struck_text_and_lowered_digits_are_marked(tmp_path):
    page = [
        placed("Prices", 72, 760, 20),
        placed("Day passes", 72, 730, font="B"),
        placed("4035 euros for all of the visitors, underlined", 72, 700),
        "0.5 w 72 703.5 m 84.2 703.5 l S 200 698 m 280 698 l S\n",
        "BT /F 11 Tf 72 660 Td (CO) Tj /F 7 Tf -2 Ts (2) Tj /F 11 Tf 0 Ts ( rises) Tj ET",
    ]
    expected = "# Prices\n\n## Day passes\n\n~~40~~ 35 euros for all of the visitors, underlined\n\nCO₂ rises"
    assert text_of(tmp_path, page) == expected


def test_a_page_that_is_turned_reads_as_an_upright_one(tmp_path):
    assert text_of(tmp_path, ["0 1 -1 0 800 0 cm ", *lines(LEFT)], page_settings="/Rotate 90") == " ".join(LEFT)
