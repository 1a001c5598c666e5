"""Where data is kept when no folder is named, and who can read it."""

import errno
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from filelock import FileLock

from msa_server.gateway.catalog import keys
from msa_server.gateway.catalog.database import Database
from msa_server.launcher.data_folder import default_data
from tests.support import stored, tiny
from tests.support.cluster import start_cluster
from tests.support.command import msa, msa_json
from tests.support.files import write

MODEL = ("--model", tiny.MODEL)
RELEASED = stored.ROOT / "format-2-native"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MSA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "share"))
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


@pytest.fixture
def notes(tmp_path):
    for n in range(4):
        write(tmp_path / f"a/notes/{n}.md", f"The secret number is {n}.")
    return tmp_path / "a/notes"


def open_to_others(folder):
    return [path for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077]


def cached(tmp_path, name, corpus=None):
    """A folder as the last release left it in the cache."""
    folder = shutil.copytree(RELEASED, tmp_path / "cache/banks" / name)
    with closing(sqlite3.connect(folder / "catalog.sqlite")) as db, db:
        db.execute("UPDATE documents SET preloaded = 1, source = ? WHERE id = '0' AND ?", (str(corpus), bool(corpus)))
    return folder


def test_uploads_and_keys_outlast_other_flags_a_cleaned_cache_and_a_move_and_are_private(notes, tmp_path):
    msa("add", write(tmp_path / "upload.txt", "Uploaded."), *MODEL, "--corpus", notes)
    data = default_data(tiny.checkpoint(), notes)
    msa("key", "create", "root", "--grant=admin", "--data", data)
    shutil.rmtree(tmp_path / "cache")
    moved = notes.rename(tmp_path / "renamed")
    (moved / "0.md").unlink()

    other = tiny.variant(tmp_path / "other", rms_norm_eps=1e-5).folder
    flags = ("--model", other, "--dtype=bfloat16", "--passage-tokens=64", "--corpus", moved)
    result = msa("snapshot", tmp_path / "saved", *flags)
    assert "encoded again" in result.stderr and "4 documents deleted" in result.stderr
    ids = {document["id"] for document in msa_json("ls", *flags)}
    assert ids == {"upload.txt", "renamed/1.md", "renamed/2.md", "renamed/3.md"}
    assert default_data(tiny.checkpoint(), moved) == data
    assert [key["name"] for key in msa_json("key", "ls", "--data", data)] == ["root"]
    assert not open_to_others(tmp_path / "share") and not open_to_others(tmp_path / "saved")


def test_another_precision_keeps_a_banks_settings(notes):
    msa("ls", *MODEL, "--corpus", notes, "--passage-tokens=64")
    result = msa("bank", "ls", "--json", *MODEL, "--corpus", notes, "--dtype=bfloat16")
    assert "encoded again" in result.stderr and '"passage_tokens": 64' in result.stdout


def test_without_a_corpus_another_model_is_refused_and_a_removal_is_erased(notes, tmp_path):
    msa("add", notes, *MODEL)
    refused = msa("ls", "--model", tiny.variant(tmp_path / "other", rms_norm_eps=1e-5).folder, check=False)
    assert refused.returncode and "msa reindex" in refused.stderr
    msa("rm", "notes/1.md", *MODEL)
    everything = b"".join(path.read_bytes() for path in (tmp_path / "share").rglob("*") if path.is_file())
    assert b"number is 2" in everything and b"number is 1" not in everything and b"notes/1.md" not in everything


def test_each_corpus_has_its_own_folder_even_a_copy_or_one_that_takes_anothers_name(notes, tmp_path):
    corpora = [None, notes, shutil.copytree(notes, tmp_path / "b/notes"), write(tmp_path / "default/a.md", "A.").parent]
    folders = [default_data(tiny.checkpoint(), corpus) for corpus in corpora]
    assert folders == [default_data(tiny.checkpoint(), corpus) for corpus in corpora]
    shutil.rmtree(notes)
    folders.append(default_data(tiny.checkpoint(), write(tmp_path / "c/notes/0.md", "Unrelated.").parent))
    assert len(set(folders)) == 5


@pytest.mark.parametrize("other_disk", [False, True])
async def test_folders_in_the_cache_are_moved_and_open_whole(other_disk, notes, tmp_path, monkeypatch, encoded):
    rename = Path.rename

    def within_a_disk(path, target):
        if ("cache" in path.parts) != ("cache" in target.parts):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(path, target)

    old = cached(tmp_path, "default-0123456789ab"), cached(tmp_path, "notes-0123456789ab", notes)
    if other_disk:
        monkeypatch.setattr(Path, "rename", within_a_disk)
    new = [default_data(tiny.checkpoint(), corpus) for corpus in (None, notes)]
    assert [folder.resolve() for folder in old] == new
    shutil.rmtree(tmp_path / "cache")
    for folder in new:
        async with start_cluster(folder, stored.checkpoint(RELEASED.name, tmp_path), shards=None) as cluster:
            await stored.assert_holds(cluster.api, folder)
        assert not encoded and not open_to_others(folder / "catalog.sqlite")
        assert not open_to_others(folder / "memory/replica-0/shard-0")


async def test_of_a_corpuss_folders_the_one_with_keys_is_used_and_the_others_are_named(notes, tmp_path, caplog):
    first, with_keys, last = (cached(tmp_path, f"notes-{digit * 12}", notes) for digit in "012")
    with closing(Database(with_keys / "catalog.sqlite")) as catalog:
        await catalog.write(keys.SCOPE, keys.install, "a secret of some length")
    assert default_data(tiny.checkpoint(), notes) == with_keys.resolve()
    assert all(f"{folder.resolve()} also holds" in caplog.text for folder in (first, last))


def test_a_folder_that_is_being_served_stays_until_it_is_free(tmp_path):
    old = cached(tmp_path, "default-0123456789ab")
    with FileLock(old / "memory/replica-0/shard-0/lock"):
        assert default_data(tiny.checkpoint(), None) == old and not old.is_symlink()
    assert default_data(tiny.checkpoint(), None) == old.resolve() != old


def test_a_given_folder_is_closed_to_others_unless_it_holds_other_things(tmp_path):
    for other_things in (True, False):
        data = shutil.copytree(RELEASED, tmp_path / str(other_things))
        for name in () if other_things else ("bank.snapshot", "expected.json"):
            (data / name).unlink()
        msa("ls", *MODEL, "--data", data)
        left = {data, data / "bank.snapshot", data / "expected.json"} if other_things else set()
        assert set(open_to_others(data)) == left
