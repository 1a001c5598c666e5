"""Reads a shard's folder back after a restart."""

import logging
from pathlib import Path

from memory_node.segment import NAME, Segment, map_segment, verify_segment
from msa_core.errors import Corrupt

log = logging.getLogger(__name__)


def recover(folder: Path) -> list[Segment]:
    """The sound segments that follow each other from position 0. The rest are deleted.

    Shards are derived data: a replica that comes back at an earlier position is sent what it lacks.
    """
    segments: list[Segment] = []
    for path in sorted(folder.glob("*.segment")):
        try:
            name = NAME.fullmatch(path.name)
            if not name or int(name["after"]) != (segments[-1].through if segments else 0):
                raise Corrupt(f"{path} doesn't follow a sound segment")
            verify_segment(path)
            segments.append(map_segment(path))
        except Corrupt as error:
            log.warning("%s; its passages will be encoded again", error)
            path.unlink()
    for draft in folder.glob("*.draft"):
        draft.unlink()
    return segments
