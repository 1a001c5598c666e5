"""Runs a chat or a completion, from the bank that it means or from none."""

from msa_core.errors import quoted
from msa_core.proto import api
from msa_server.gateway.access.guard import Guard
from msa_server.http.failures import BadParameter, ModelNotFound
from msa_server.http.openai.banks import ChatBanks
from msa_server.http.openai.bodies import Body, CompletionBody, Memory
from msa_server.http.openai.chat_body import ChatBody
from msa_server.http.openai.names import ModelNames, bank_named
from msa_server.http.openai.pieces import Pieces, answered, generated, side_by_side, with_sources


class Chats:
    def __init__(self, guard: Guard, names: ModelNames, banks: ChatBanks) -> None:
        self.names = names
        self._guard = guard
        self._banks = banks

    async def chat(self, body: ChatBody, show_retrieval: bool = False) -> Pieces:
        """A native checkpoint retrieves before it answers, and `show_retrieval` gives that as reasoning."""
        adapter = await self._prepare(body)
        if not (await self._banks.is_used_by_default() if body.memory is None else body.memory):
            notices = await self._banks.notices_without() if body.memory is None else []
            return generated(self._guard.generate(body.without_memory(adapter)), notices)
        request = body.with_memory(adapter)
        request.bank = await self._readable(request.bank)
        request.decoding.show_retrieval = show_retrieval
        pieces = answered(self._guard.ask(request))
        lists_sources = isinstance(body.memory, Memory) and body.memory.sources
        return with_sources(pieces) if lists_sources and not request.decoding.WhichOneof("constraint") else pieces

    async def complete(self, body: CompletionBody) -> Pieces:
        requests = body.generations(await self._prepare(body))
        for request in requests:
            if request.HasField("memory"):
                request.memory.bank = await self._readable(request.memory.bank)
        return side_by_side([generated(self._guard.generate(request)) for request in requests], body.n or 1)

    async def require_bank(self, name: str) -> None:
        self._guard.require(api.SCOPE_READ, name)
        if not await self._banks.exists(name):
            raise ModelNotFound(f"there is no bank {quoted(name)}")

    async def _prepare(self, body: Body) -> str:
        """Turns a model that is a bank into `memory`. Returns the adapter."""
        adapter = self.names.adapter_of(body.model)
        body.require_supported()
        if bank := bank_named(body.model):
            memory = body.memory if isinstance(body.memory, Memory) else Memory()
            if body.memory is False or memory.bank not in ("", bank):
                raise BadParameter("memory", f"'memory' contradicts the model, which is the bank {quoted(bank)}")
            if not (memory.user or memory.remember):
                await self.require_bank(bank)
            body.memory = memory.model_copy(update={"bank": bank, "sources": memory.sources is not False})
        return adapter

    async def _readable(self, named: str) -> str:
        bank = named or self._banks.default_bank
        self._guard.require(api.SCOPE_READ, bank)
        await self._banks.await_loaded(bank)
        return bank
