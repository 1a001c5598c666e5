"""Chooses the model that answers a request.

The new model answers its share only where it can answer as truly as the old one: its nodes are up, and the bank's
twin shows every write that the bank does. Otherwise the old one answers, so a change fails no request.
"""

import asyncio
import random
import time
import zlib
from typing import NamedTuple

from sqlalchemy import Connection

from msa_core.errors import Mismatch, quoted
from msa_server.gateway.catalog import log, model_change, rebuilding
from msa_server.gateway.catalog.banks import Bank, Stage
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.changing.models import ServedModels
from msa_server.gateway.serving import Serving

# A request waits this long for a twin that is only so many passages behind.
_PATIENCE_SECONDS = 1.0
_FEW_PASSAGES = 64
_POLL_SECONDS = 0.02


class Wish(NamedTuple):
    """What of a request bears on its model."""

    # None if it reads no bank.
    bank: str | None
    # A session stays with one model, which has its cache.
    session: str = ""
    adapter: str = ""
    names_tokens: bool = False
    names_passages: bool = False
    # A bank that doesn't exist reads as empty.
    may_be_new: bool = False


class Traffic:
    def __init__(self, catalog: Database, models: ServedModels) -> None:
        self._catalog = catalog
        self._models = models

    async def choose(self, wish: Wish) -> tuple[Serving, Bank | None]:
        """The model, and the bank as that model has it."""
        models = self._models
        holder, bank = (models.current, None) if wish.bank is None else await models.find(wish.bank, wish.may_be_new)
        new = models.next
        if not new or holder is new or not await self._is_for(new, holder, wish, bank):
            return holder, bank
        if bank is None:
            return new, None
        twin = await self._fresh_twin(new, bank)
        return (new, twin) if twin else (holder, bank)

    async def _is_for(self, new: Serving, old: Serving, wish: Wish, bank: Bank | None) -> bool:
        """The shares are read afresh, so that going back holds at once on every gateway."""
        change = await self._catalog.read(model_change.read)
        if not change or not change.new.matches(new.cluster.fingerprint):
            return False
        share = change.share_of(bank.name if bank else None)
        if bank and share and wish.names_passages:
            raise Mismatch(f"two models answer from {quoted(bank.name)}, and each numbers its passages its own way")
        if new.cluster.gap():
            return False
        if wish.names_tokens and old.cluster.fingerprint.tokenizer != new.cluster.fingerprint.tokenizer:
            return False
        is_in_old, is_in_new = (wish.adapter in each.cluster.adapters() for each in (old, new))
        if is_in_old != is_in_new:
            return is_in_new
        return (zlib.crc32(wish.session.encode()) / 2**32 if wish.session else random.random()) < share

    async def _fresh_twin(self, new: Serving, bank: Bank) -> Bank | None:
        give_up = time.monotonic() + _PATIENCE_SECONDS
        while True:
            twin, is_near = await self._catalog.read(_twin_if_fresh, bank)
            if twin or not is_near or time.monotonic() > give_up:
                return twin if twin and new.directory.serves(twin) else None
            new.keeper.rounds.wake()
            await asyncio.sleep(_POLL_SECONDS)


def _twin_if_fresh(db: Connection, bank: Bank) -> tuple[Bank | None, bool]:
    """The twin, if it shows all that `bank` did when that was read. Otherwise, whether it soon will."""
    twin = rebuilding.successor(db, bank)
    if twin is None or twin.stage != Stage.BUILDING:
        return None, False
    shown = rebuilding.shown_version(db, twin)
    if shown is None:
        return None, False
    if shown >= bank.visible_version:
        return twin, True
    return None, max(log.pending(db, twin), bank.visible_version - shown) <= _FEW_PASSAGES
