"""Decides which bank a chat or a completion answers from, and waits until that is there to be read.

An OpenAI client shows no notices, so to its user an answer from a bank that is still loading looks like any other.
"""

import asyncio
import time

from msa_core.errors import Unavailable, quoted
from msa_server.gateway.app import Gateway
from msa_server.gateway.catalog import banks

_PATIENCE_SECONDS = 30.0
_POLL_SECONDS = 0.1


class ChatBanks:
    def __init__(self, gateway: Gateway, patience: float = _PATIENCE_SECONDS) -> None:
        self._gateway = gateway
        self._patience = patience

    @property
    def default_bank(self) -> str:
        return self._gateway.default_bank

    async def is_used_by_default(self) -> bool:
        """False on a server that was given no documents, which is then an ordinary language model."""
        gateway = self._gateway
        bank = await gateway.catalog.read(banks.find, gateway.default_bank)
        return gateway.has_corpus or bool(bank and bank.documents)

    async def exists(self, name: str) -> bool:
        return name == self.default_bank or bool(await self._gateway.catalog.read(banks.find, name))

    async def notices_without(self) -> list[str]:
        """For a chat that didn't say whether it wants documents, and gets none."""
        if not await self._gateway.catalog.read(banks.hold_documents):
            return []
        return [
            f"answered without documents: the bank {quoted(self.default_bank)} is empty, and `memory` names no other"
        ]

    async def await_loaded(self, name: str) -> None:
        give_up = time.monotonic() + self._patience
        while await self._is_loading(name):
            if time.monotonic() > give_up:
                raise Unavailable(f"the bank {quoted(name)} is still loading; try again soon")
            await asyncio.sleep(_POLL_SECONDS)

    async def _is_loading(self, name: str) -> bool:
        """True during start-up, and until a bank's first documents can be found."""
        gateway = self._gateway
        if gateway.starting and name == gateway.default_bank:
            return True
        bank = await gateway.catalog.read(banks.find, name)
        return bool(bank and bank.documents and not bank.visible_version)
