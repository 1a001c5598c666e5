"""No source silently replaces another's documents, and each that is given again replaces its own."""

import io
import json
import shutil
import sys
import uuid

import pytest

from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_server.client import sourcing
from msa_server.files.corpus import Corpus
from msa_server.files.opening import STDIN
from msa_server.files.reading import Reading
from msa_server.metadata import plain
from tests.support.cluster import listed, put, reindex, restore, search, snapshot
from tests.support.files import write


class Bank:
    def __init__(self, cluster):
        self.cluster, self.name = cluster, uuid.uuid4().hex
        self.head = api.PutDocumentsRequest(bank=self.name)

    async def add(self, path, replace=False, **reading):
        return await sourcing.add(self.cluster.api, self.head, [Corpus(path, Reading(**reading))], replace)

    async def sync(self, path, force=False):
        return await sourcing.sync(self.cluster.api, self.head, [Corpus(path)], False, force)

    async def follow(self, path):
        return await sourcing.follow(self.cluster.gateway, self.head, Corpus(path))

    async def texts(self):
        return await listed(self.cluster.api, self.name)

    async def metadata(self):
        pages = self.cluster.api.list_documents(api.ListDocumentsRequest(bank=self.name))
        return {document.id: plain(document.metadata) async for page in pages for document in page.documents}


@pytest.fixture
async def bank(stocked):
    yield (bank := Bank(stocked))
    await stocked.api.delete_bank(api.DeleteBankRequest(name=bank.name))


def notes(folder, count=6):
    for n in range(count):
        write(folder / f"{n}.md", f"Note {n}.")
    return folder


def table(path, rows):
    return write(path, "id,text\n" + "".join(f"{id},{text}\n" for id, text in rows.items()))


@pytest.mark.parametrize("way", ["follow", "sync"])
@pytest.mark.parametrize("stray", [True, False])
async def test_a_missing_mount_deletes_nothing(bank, way, stray, tmp_path):
    await getattr(bank, way)(mount := notes(tmp_path / "mnt"))
    shutil.rmtree(mount)
    mount.mkdir()
    if stray:
        write(mount / "stray.txt", "Left behind.")
    loaded = await getattr(bank, way)(mount)
    assert not loaded.deleted and "6 of the 6 documents" in loaded.withheld and len(await bank.texts()) == 6 + stray
    assert len((await bank.sync(mount, force=True)).deleted) == 6


@pytest.mark.parametrize("way", ["follow", "sync"])
@pytest.mark.parametrize("new", ["b/notes", "a/renamed", "b/renamed"])
async def test_a_folder_that_has_moved_is_the_same_source_and_keeps_what_it_was_given(bank, way, new, tmp_path):
    await getattr(bank, way)(old := notes(tmp_path / "a/notes"))
    await bank.add(old, metadata={"secret": True})
    (tmp_path / "b").mkdir()
    folder = old.rename(tmp_path / new)
    (folder / "0.md").unlink()
    write(folder / "1.md", "Edited.")
    loaded = await getattr(bank, way)(folder)
    assert "notes/0.md" in loaded.deleted and not loaded.outcome.conflicts
    assert await bank.texts() == {f"{folder.name}/{path.name}": path.read_text() for path in folder.iterdir()}
    assert list((await bank.metadata()).values()) == [{"secret": True}] * 5

    (folder / "2.md").unlink()
    assert (await getattr(bank, way)(folder)).deleted == [f"{folder.name}/2.md"]


async def test_renaming_most_of_a_folders_files_trips_no_guard(bank, tmp_path):
    await bank.follow(notes(tmp_path / "n/old").parent)
    (tmp_path / "n/old").rename(tmp_path / "n/new")
    assert len((await bank.follow(tmp_path / "n")).deleted) == 6
    assert sorted(await bank.texts()) == [f"n/new/{n}.md" for n in range(6)]


async def test_another_source_that_is_out_of_reach_is_left_alone(bank, tmp_path):
    await bank.follow(share := notes(tmp_path / "share"))
    shutil.rmtree(share)
    assert not (await bank.follow(write(tmp_path / "other/a.md", "Other.").parent)).deleted
    assert len(await bank.texts()) == 7


@pytest.mark.parametrize("added", ["", "sub", "sub/late.md"])
async def test_a_file_that_was_added_under_the_corpus_goes_with_it(bank, added, tmp_path):
    await bank.follow(folder := notes(tmp_path / "n"))
    late = write(folder / "sub/late.md", "Late.")
    await bank.add(folder / added)
    assert not (await bank.follow(folder)).deleted
    late.unlink()
    await bank.follow(folder)
    assert "Late." not in (await bank.texts()).values() and len(await bank.texts()) == 6


async def test_given_metadata_outlasts_rereading_and_the_files_own_follows_the_file(bank, tmp_path):
    def row(text, **metadata):
        return write(tmp_path / "n/rows.jsonl", json.dumps({"id": "r", "text": text, "metadata": metadata})).parent

    await bank.follow(folder := row("One.", public=True, year=1, team="a"))
    await bank.add(folder, metadata={"secret": True})
    await put(bank.cluster.api, {"r": ("One.", {"public": True, "year": 1, "team": "b", "secret": True})}, bank.name)
    await reindex(bank.cluster.api, name=bank.name)
    await restore(bank.cluster.api, await snapshot(bank.cluster.api, bank.name), name=bank.name, replace=True)
    assert (await bank.follow(folder)).outcome.unchanged == 1

    await bank.follow(row("Two.", year=2, team="a"))
    assert await bank.metadata() == {"r": {"secret": True, "team": "b", "year": 2}}
    assert not await search(bank.cluster.api, "q", bank=bank.name, filter={"secret": {"$ne": True}})
    await bank.add(folder, metadata={"secret": False})
    assert (await bank.metadata())["r"]["secret"] is False


async def test_a_columns_metadata_outlasts_a_reading_without_it_and_goes_with_its_cell(bank, tmp_path):
    await bank.add(path := write(tmp_path / "t.csv", "id,text,team\na,One.,ops\n"), metadata_columns=("team",))
    await bank.follow(path)
    assert await bank.metadata() == {"a": {"team": "ops"}}
    await bank.add(write(path, "id,text,team\na,One.,\nb,Two.,dev\n"), metadata_columns=("team",))
    assert await bank.metadata() == {"a": {}, "b": {"team": "dev"}}


async def test_a_second_pipe_needs_its_own_id(bank, monkeypatch):
    async def pipe(text, **options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return (await bank.add(STDIN, **options)).outcome

    await pipe("First.")
    assert (await pipe("First.")).unchanged == 1
    assert [conflict.id for conflict in (await pipe("Second.")).conflicts] == ["stdin"]
    await pipe("Second.", stdin_id="second")
    assert await bank.texts() == {"stdin": "First.", "second": "Second."}
    assert (await pipe("Third.", replace=True)).replaced == 1


async def test_rows_of_another_table_or_of_the_api_are_replaced_only_on_request(bank, tmp_path):
    await bank.add(jan := table(tmp_path / "jan.csv", {"a": "January.", "b": "Cold."}))
    feb = table(tmp_path / "feb.csv", {"a": "February.", "c": "Wet."})
    assert [(c.id, c.held_by) for c in (await bank.add(feb)).outcome.conflicts] == [("a", str(jan.resolve()))]
    await put(bank.cluster.api, {"b": "Put."}, bank.name)
    assert [conflict.id for conflict in (await bank.follow(jan)).outcome.conflicts] == ["b"]
    assert await bank.texts() == {"a": "January.", "b": "Put.", "c": "Wet."}
    await bank.add(feb, replace=True)
    assert (await bank.texts())["a"] == "February."


@pytest.mark.parametrize(("first", "again"), [("t.csv", "t.csv"), ("", ""), ("", "t.csv"), ("t.csv", "")])
async def test_a_shorter_table_loses_its_rows_unless_some_cant_be_read(bank, first, again, tmp_path):
    path = table(tmp_path / "t.csv", dict.fromkeys("abcd", "Old."))
    await bank.add(tmp_path / first)
    write(path, "id,text\na,Old.\na,Twice.\n")
    assert not (await bank.add(tmp_path / again)).deleted
    table(path, {"a": "New."})
    assert (await bank.add(tmp_path / again)).deleted == list("bcd") and await bank.texts() == {"a": "New."}


async def test_a_shorter_list_replaces_its_own_and_is_refused_beside_anothers(bank, tmp_path):
    await bank.follow(first := write(tmp_path / "first.json", json.dumps([f"Old {n}." for n in range(8)])))
    short = json.dumps(["New 0.", "New 1."])
    with pytest.raises(InvalidArgument, match=r"another corpus.*first\.json"):
        await bank.follow(write(tmp_path / "second.json", short))
    assert len((await bank.follow(write(first, short))).deleted) == 6
    assert await bank.texts() == {"0": "New 0.", "1": "New 1."}


@pytest.mark.parametrize("wait", ["true", "false"])
async def test_each_uploaded_file_is_a_source(http, wait):
    async def upload(name, rows, **more):
        files = {"file": (name, "id,text\n" + rows)}
        return (await http.post(f"{bank}/files", files=files, params={"wait": wait, **more})).json()

    bank = f"/v1/banks/{uuid.uuid4().hex}"
    await upload("jan.csv", "a,January.\nb,Cold.\nc,Dark.\n")
    assert (await upload("feb.csv", "a,February.\n"))["conflicts"] == [{"id": "a", "held_by": "the upload jan.csv"}]
    assert (await upload("jan.csv", "a,Mild.\n"))["deleted"] == ["b", "c"]
    assert [row["text"] for row in (await http.get(f"{bank}/documents")).json()["documents"]] == ["Mild."]
    assert (await upload("feb.csv", "a,February.\n", replace="true"))["replaced"] == 1
    await http.delete(bank)
