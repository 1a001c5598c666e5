"""The data folder of a user who names none: one for each corpus, and one for no corpus, whatever the model.

Uploads and keys are kept there too, so the folder must be found again. It follows a corpus that is moved or renamed.
"""

import logging
import re
import tempfile
from pathlib import Path

from filelock import FileLock

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.runtime.folders import PRIVATE_FILE, data_home, make_private_folder
from msa_server.launcher.cached_folders import NO_CORPUS_LABEL, contents_of, label_of, move_from_cache
from msa_server.launcher.corpus_record import CorpusRecord

log = logging.getLogger(__name__)


def default_data(checkpoint: Checkpoint | None, corpus: Path | None) -> Path:
    root = data_home() / "banks"
    make_private_folder(root)
    path = corpus.expanduser().resolve() if corpus else None
    label = label_of(path.name) if path else NO_CORPUS_LABEL
    current = CorpusRecord.of(path)
    with FileLock(root / "lock", mode=PRIVATE_FILE):
        in_use = move_from_cache(root)
        known = [*sorted(filter(Path.is_dir, root.glob("[!.]*"))), *in_use]
        records = {folder: record for folder in known if (record := CorpusRecord.read(folder))}
        folders = (
            [folder for folder, record in records.items() if record.path == current.path]
            or [folder for folder in known if folder not in records and _has_label(folder, label)]
            or [folder for folder, record in records.items() if path and record.moved_to(path)]
            or [Path(tempfile.mkdtemp(prefix=f"{label}-", dir=root))]
        )
        for folder in folders:
            current.write(folder)
        return _choose(folders, checkpoint)


def _has_label(folder: Path, label: str) -> bool:
    return bool(re.fullmatch(rf"{re.escape(label)}-\w+", folder.name))


def _choose(folders: list[Path], checkpoint: Checkpoint | None) -> Path:
    """A corpus may have several, from when there was one for each model. Keys count first, so none is left open."""
    if len(folders) == 1:
        return folders[0]
    weights = Fingerprint.of(checkpoint).weights if checkpoint else None
    contents = {folder: contents_of(folder) for folder in folders}

    def rank(folder: Path) -> tuple[bool, bool, bool]:
        held = contents[folder]
        return held.has_keys, held.has_own_documents, weights in held.weights

    chosen = max(folders, key=rank)
    for folder, held in contents.items():
        if folder != chosen and (held.has_keys or held.has_own_documents):
            log.warning("%s also holds documents or keys for this corpus; give it as --data to use them", folder)
    return chosen
