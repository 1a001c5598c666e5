"""Reads a shard's folder back after a restart."""

import logging
from pathlib import Path

from memory_node.storage.segment import NAME
from memory_node.storage.stored import SIDECAR_SUFFIX, Stored
from msa_core.errors import Corrupt

log = logging.getLogger(__name__)


def recover(folder: Path, lazily: bool = False) -> list[Stored]:
    """The sound segments in order, perhaps with gaps between them. The rest are deleted.

    A compaction that was interrupted leaves its result beside its inputs. The result is the one that
    reaches further, or else the smaller.
    """
    named = [(path, name) for path in folder.glob("*.segment") if (name := NAME.fullmatch(path.name))]
    named.sort(key=lambda entry: (int(entry[1]["after"]), -int(entry[1]["through"]), entry[0].stat().st_size))
    sound: list[Stored] = []
    for path, name in named:
        if sound and int(name["after"]) < sound[-1].segment.through:
            path.unlink()
            continue
        try:
            sound.append(Stored.open(path, lazily))
        except Corrupt as error:
            log.warning("%s; its passages will be copied from a replica or encoded again", error)
            path.unlink()
    orphans = [path for path in folder.glob(f"*{SIDECAR_SUFFIX}") if not path.with_suffix(".segment").exists()]
    for path in (*folder.glob("*.draft"), *orphans):
        path.unlink()
    return sound
