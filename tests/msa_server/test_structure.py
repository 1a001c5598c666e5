"""Headings, tables, slides and sheets, from a file to a passage and its citation."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msa_core.proto import api
from msa_core.runtime.tasks import stream_of
from msa_server import AsyncClient
from msa_server.gateway.text.outline import Outline
from tests.support import tiny
from tests.support.cluster import ask, listed, reindex, restore, search, snapshot, start_cluster
from tests.support.command import msa, msa_json
from tests.support.files import FILES, write

HEADER = "| Pump | Bay |\n| --- | --- |\n"
ROWS = "".join(f"| P{number} | {number} |\n" for number in range(30))
MANUAL = (
    f"# Plant\n\n## Pumps\n\n{HEADER}{ROWS}\nAfter the table.\n\n```\n# code\n```\n\n## Valves\n\n{'A valve. ' * 60}"
)


async def put_text(client, bank, text=MANUAL, **fields):
    document = api.Document(id="manual", text=text, **fields)
    request = api.PutDocumentsRequest(bank=bank, documents=[document], settings={"passage_tokens": 96})
    return await client.put_documents(stream_of([request]))


async def passages(client, bank):
    hits = sorted(await search(client, "pump", bank=bank, limit=100), key=lambda hit: hit.span.start)
    return [(list(hit.headings), hit.text, hit.span.start, hit.span.end) for hit in hits]


async def test_a_passage_has_its_headings_and_its_tables_header_through_a_snapshot_and_a_reindex(stocked, tokenizer):
    await put_text(stocked.api, "outlined", markdown=True)
    found = await passages(stocked.api, "outlined")
    assert "".join(MANUAL[start:end] for *_, start, end in found) == MANUAL
    for headings, text, start, end in found:
        continues = MANUAL.index(ROWS) <= start < MANUAL.index(ROWS) + len(ROWS)
        assert text == HEADER * continues + MANUAL[start:end] and len(tokenizer.ids(text)) <= 96
        assert headings == ["Plant", "Valves" if start >= MANUAL.index("## Valves") else "Pumps"]
    assert sum(text.startswith(HEADER) for _, text, *_ in found) > 1

    await restore(stocked.api, await snapshot(stocked.api, "outlined"), name="outlined-copy")
    await reindex(stocked.api, name="outlined")
    assert await passages(stocked.api, "outlined-copy") == await passages(stocked.api, "outlined") == found


async def test_the_model_reads_a_passage_after_its_headings_and_header(tmp_path):
    async with start_cluster(tmp_path / "data", tiny.ordinary(tmp_path / "model"), grpc=False) as cluster:
        await put_text(cluster.api, "", markdown=True)
        answer = await ask(cluster.api, "Bay?", routing={"selections": {"numbers": [1]}}, stopping={"max_tokens": 1})
    assert f"Plant\nPumps\n{HEADER}| P" in answer.transcript


@pytest.mark.parametrize(("text", "replaced"), [("# Short\n\nOne passage.", 0), (MANUAL, 1)])
async def test_a_stored_text_is_encoded_again_as_markdown_only_if_that_changes_a_passage(loaded, text, replaced):
    bank = f"gains-{replaced}"
    await put_text(loaded.api, bank, text)
    assert all(not headings for headings, *_ in await passages(loaded.api, bank))
    assert (await put_text(loaded.api, bank, text, markdown=True)).replaced == replaced
    for markdown in (True, False, True):
        assert (await put_text(loaded.api, bank, text, markdown=markdown)).unchanged == 1


@pytest.mark.parametrize(
    ("text", "headings"),
    [
        ("---\ntitle: x\n---\nHere", []),
        ("Top\n===\n\nPart\n---\n\nHere", ["Top", "Part"]),
        ("# A\n### B\n## C ##\nHere", ["A", "C"]),
        ("# A\n~~~\n# B\n~~~\n#tag\nHere", ["A"]),
        ("# A\r\n\r\nHere", ["A"]),
    ],
)
def test_headings_are_found_as_markdown_has_them(text, headings):
    assert Outline(text).headings(text.index("Here"), "Here") == (headings, len(headings))


@given(st.lists(st.sampled_from(["# A", "## B", "| a | b |", "| - | - |", "```", "---", "text", ""])))
def test_any_offset_has_a_header_that_came_before_it(lines):
    text = "\n".join(lines)
    outline = Outline(text)
    for start in range(len(text)):
        assert outline.table_header(start) in text[:start]


async def test_a_citation_gives_its_page_slide_or_sheet_and_what_is_left_out_is_said_once(loaded):
    files = [FILES / "saved-as" / name for name in ("manual.pdf", "deck.pptx", "stock.xlsx")]
    target = ("--server", loaded.address, "--bank=places")
    added = await asyncio.to_thread(msa, "add", *files, *target)
    assert added.stderr.count("hidden slides (1)") == added.stderr.count("hidden sheets (1)") == 1
    [found] = await asyncio.to_thread(msa_json, "search", "x", *target)
    places = {
        (hit["id"], kind, hit[kind]) for hit in found["hits"] for kind in ("page", "slide", "sheet") if kind in hit
    }
    assert {("manual.pdf", "page", 1), ("deck.pptx", "slide", 3), ("stock.xlsx#Stock!5", "sheet", "Stock")} <= places
    assert ("deck.pptx", "page", 3) not in places
    assert "deck.pptx, slide 3: Third" in (await asyncio.to_thread(msa, "search", "x", *target)).stdout


async def test_an_upload_says_what_was_left_out(http):
    files = [("file", (name, (FILES / name).read_bytes())) for name in ("hidden.docx", "workbook.xlsx")]
    added = (await http.post("/v1/banks/told/files", files=files)).json()
    assert (added["added"], added["notices"]) == (3, ["hidden.docx: left out pieces of hidden text (1)"])


@pytest.mark.parametrize("column", ["text", "name"])
@pytest.mark.parametrize("together", [False, True])
async def test_rows_without_ids_from_two_files_never_collide(loaded, tmp_path, column, together):
    bank = f"rows-{column}-{together}"
    paths = [
        write(tmp_path / f"{year}/rows.csv", f"{column}\nOf {year}.\nMore of {year}.") for year in range(2022, 2025)
    ]
    async with AsyncClient(loaded.address, bank=bank) as client:
        for some in [paths] if together else [[path] for path in paths]:
            assert not (await client.add_files(*some)).conflicts
        before = await listed(loaded.api, bank)
        assert len(before) == 6 and before.keys() >= {"0" if column == "text" else "2023/rows.csv#0", "rows.csv#0"}
        again = await client.add_files(*reversed(paths))
        assert again.unchanged == 6 and await listed(loaded.api, bank) == before


async def test_a_file_that_the_bank_has_goes_on_being_followed_once_it_is_ignored(loaded, tmp_path):
    write(tmp_path / "notes/a.md", "A.")
    write(tmp_path / "notes/private/b.md", "B.")
    sync = ("add", "--sync", tmp_path / "notes", "--server", loaded.address, "--bank=ignored")
    await asyncio.to_thread(msa, *sync)
    for name, text in {".gitignore": "private", "private/b.md": "New.", "private/c.md": "C."}.items():
        write(tmp_path / "notes" / name, text)
    assert "what .gitignore names" in (await asyncio.to_thread(msa, *sync)).stderr
    assert await listed(loaded.api, "ignored") == {"notes/a.md": "A.", "notes/private/b.md": "New."}
