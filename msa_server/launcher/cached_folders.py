"""Moves the data folders that 0.1.0 kept in the cache folder, where a clean-up would take uploads and keys with it."""

import contextlib
import errno
import json
import logging
import os
import re
import secrets
import shutil
import sqlite3
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from msa_core.runtime.folders import PRIVATE_FILE, cache_folder, close_to_others
from msa_server.launcher.corpus_record import CorpusRecord
from msa_server.launcher.layout import catalog_file

log = logging.getLogger(__name__)

NO_CORPUS_LABEL = "default"
_CACHED_NAME = re.compile(r"(?P<label>.*)-[0-9a-f]{12}")


@dataclass(frozen=True)
class Contents:
    has_keys: bool = False
    # Some didn't come from a --corpus.
    has_own_documents: bool = False
    # The paths of its corpora, and the hashes of its banks' weights.
    corpora: list[str] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)


def label_of(name: str) -> str:
    """What the name of a corpus's data folder begins with."""
    return re.sub(r"[^A-Za-z0-9._-]+", "_", name)[:40].lstrip(".")


def contents_of(folder: Path) -> Contents:
    """It reads the catalog as it is, without migrating it."""
    if not catalog_file(folder).exists():
        return Contents()
    try:
        with contextlib.closing(sqlite3.connect(catalog_file(folder))) as db:
            return Contents(
                has_keys=bool(db.execute("SELECT 1 FROM api_keys").fetchone()),
                has_own_documents=bool(db.execute("SELECT 1 FROM documents WHERE NOT preloaded").fetchone()),
                corpora=[source for (source,) in db.execute("SELECT DISTINCT source FROM documents WHERE preloaded")],
                weights=[json.loads(each)["weights"] for (each,) in db.execute("SELECT fingerprint FROM banks")],
            )
    except sqlite3.DatabaseError:  # Whoever opens it will be told why.
        return Contents()


def move_from_cache(root: Path) -> list[Path]:
    """Into `root`. A link stays in each one's place, for those who give it as --data. Returns those that are in use."""
    cached = cache_folder() / "banks"
    if cached.resolve() == root.resolve():
        return []
    in_use = []
    for folder in sorted(cached.glob("*")):
        if folder.is_symlink() or not folder.is_dir() or not (name := _CACHED_NAME.fullmatch(folder.name)):
            continue
        label = name["label"].lstrip(".")
        close_to_others(folder)
        corpora = (Path(path) for path in contents_of(folder).corpora if label_of(Path(path).name) == label)
        corpus = next(corpora, None)
        if corpus or label == NO_CORPUS_LABEL:
            CorpusRecord.of(corpus).write(folder)
        if _is_served(folder):
            in_use.append(folder)
            continue
        target = root / f"{label}-{secrets.token_hex(6)}"
        _move(folder, target)
        folder.symlink_to(target, target_is_directory=True)
        log.warning("the data folder %s has moved out of the cache, to %s", folder, target)
    return in_use


def _is_served(folder: Path) -> bool:
    try:
        for lock in folder.glob("memory/*/*/lock"):
            with FileLock(lock, timeout=0, mode=PRIVATE_FILE):
                pass
    except Timeout:
        return True
    return False


def _move(folder: Path, target: Path) -> None:
    """Whenever it is interrupted, one of the two is whole, and no partial one has a name that is looked for."""
    try:
        folder.rename(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        draft = target.with_name(".moving")
        shutil.rmtree(draft, ignore_errors=True)
        shutil.copytree(folder, draft)
        os.sync()
        draft.rename(target)
        shutil.rmtree(folder.rename(folder.with_name(f"{folder.name}.moved")))
