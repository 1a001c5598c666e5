"""Grows a stopped cluster's default bank with passages of random keys, and K/V or terms, shaped like those that it has.

They are written straight into the catalog and the shards' folders.
"""

import asyncio
import contextlib
from dataclasses import replace
from pathlib import Path

import torch
from sqlalchemy import Connection

from memory_node.search.changes import Addition
from memory_node.storage.segment import Segment, Stamp, map_segment
from memory_node.storage.stored import Stored
from msa_core.proto import api
from msa_server.gateway.catalog import banks, history, log, writing
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.rows import Author, Draft
from msa_server.gateway.text.outline import Place
from msa_server.launcher.layout import catalog_file, memory_folder

_PASSAGE_TOKENS = 384
_PASSAGE_CHUNKS = 6
_PASSAGE_TERMS = 180
_STRETCH_PASSAGES = 1360
# So that every shard gets some of a stretch.
_FEWEST_PASSAGES = 16
# A segment at MSA-4B's shape is 0.9 GB, and is held twice while it is written.
_WRITERS = 4


async def grow(data: Path, tokens: int, shards: int, sidecars: bool) -> None:
    """`sidecars` hold the keys in int8, which only a memory node that rounds its keys reads."""
    like = next(segment for segment in map(map_segment, data.rglob("*.segment")) if segment.additions)
    writers = asyncio.Semaphore(_WRITERS)

    async def write(folder: Path, after: int, through: int, additions: list[Addition]) -> None:
        # Without the catalog's marks, a gateway would take the segment for another history and encode it again.
        marks = await catalog.read(history.between, folder.name, after, through)
        stamps = [Stamp(each.position, each.mark) for each in marks]

        def create() -> None:
            segment = replace(_random_segment(like, after, through, additions), stamps=stamps)
            Stored.create(folder, segment).keys(rounded=sidecars)

        async with writers:
            await asyncio.to_thread(create)

    with contextlib.closing(Database(catalog_file(data))) as catalog:
        async with asyncio.TaskGroup() as tasks:
            while (bank := await catalog.read(banks.get, "default")).passages < tokens // _PASSAGE_TOKENS:
                lacking = tokens // _PASSAGE_TOKENS - bank.passages
                passages = min(max(_FEWEST_PASSAGES, lacking), _STRETCH_PASSAGES)
                version, by_shard = await catalog.write(bank.name, _add_stretch, passages, shards)
                for shard, additions in by_shard.items():
                    folder = memory_folder(data, 0) / f"shard-{shard}" / bank.uuid
                    folder.mkdir(parents=True, exist_ok=True)
                    tasks.create_task(write(folder, bank.version, version, additions))


def _add_stretch(db: Connection, passages: int, shards: int) -> tuple[int, dict[int, list[Addition]]]:
    """Returns the bank's new version, and what each shard must hold by then."""
    bank = banks.get(db, "default")
    draft = Draft("Synthetic.", 0, None, Place(), _PASSAGE_TOKENS, _PASSAGE_CHUNKS)
    documents = [api.Document(id=f"synthetic-{bank.next_number + i}", text=draft.text) for i in range(passages)]
    version = writing.put(db, bank, documents, lambda *_: [draft], Author())[1].version
    stretch = log.stretch(db, bank, list(range(shards)), log.Reach(bank.version, version, passages * _PASSAGE_CHUNKS))
    log.mark_visible(db, bank, version)
    return version, {
        shard: [Addition(added.number, added.version, _PASSAGE_CHUNKS) for added in changes.additions]
        for shard, changes in stretch.by_shard.items()
    }


def _random_segment(like: Segment, after: int, through: int, additions: list[Addition]) -> Segment:
    """Its layers are alike, which saves drawing. Their queries differ, so each still selects other passages."""
    layers = len(like.layers)
    if like.terms is not None:
        additions = [addition._replace(chunks=1) for addition in additions]
    chunks = sum(addition.chunks for addition in additions)
    keys = torch.nn.functional.normalize(torch.randn(chunks, *like.keys.shape[2:]), dim=-1).to(like.keys.dtype)
    tensors = {"keys": torch.stack([keys] * layers)}
    if like.terms is None:
        tensors["kv"] = torch.stack([torch.randn(chunks, *like.kv.shape[2:]).to(like.kv.dtype)] * layers)
    else:
        # One in ten is a real term, so that questions meet long postings.
        real = like.terms[torch.randint(len(like.terms), (chunks * _PASSAGE_TERMS,))]
        tensors["terms"] = torch.where(torch.rand(len(real)) < 0.1, real, torch.randint(100_000, real.shape))
        tensors["lengths"] = torch.full((chunks,), _PASSAGE_TERMS)
    return replace(like, after=after, through=through, additions=additions, removals=[], oldest=0, **tensors)
