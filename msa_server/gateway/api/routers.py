"""The public calls on adapted banks' routers."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from sqlalchemy import Connection

from msa_core.checkpoint.fingerprint import router_hash
from msa_core.checkpoint.router_file import RouterHeader
from msa_core.errors import InvalidArgument, Mismatch, NotFound, quoted
from msa_core.proto import api, node
from msa_core.rpc.services import Stream, pieces
from msa_server import limits
from msa_server.gateway.answering.question import Question
from msa_server.gateway.banks.directory import BankDirectory, bank_name
from msa_server.gateway.banks.routers import Routers, fitted_to
from msa_server.gateway.catalog import banks, log, reading
from msa_server.gateway.catalog.bank_settings import BankSettings, last_cheap_layer
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.indexing import samples
from msa_server.gateway.indexing.indexer import Indexer
from msa_server.gateway.maintenance.reindexing import Reindexer
from msa_server.gateway.maintenance.statuses import BankStatuses
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.text.model import ServedModel
from msa_server.gateway.text.templates import Passage
from msa_server.services import DEFAULT_BANK

_LEAST_PASSAGES = 16
_LEAST_QUESTIONS = 10
# Of the documents that labelled questions need.
_LABELLED_CHARACTERS = 4_000_000
_MOST_LAYERS = 4
_TRAINING_STEPS = 30


class RouterCalls:
    def __init__(
        self,
        catalog: Database,
        nodes: Dispatcher,
        directory: BankDirectory,
        model: ServedModel,
        routers: Routers,
        statuses: BankStatuses,
        indexer: Indexer,
        reindexer: Reindexer,
    ) -> None:
        self._catalog = catalog
        self._nodes = nodes
        self._directory = directory
        self._model = model
        self._routers = routers
        self._statuses = statuses
        self._indexer = indexer
        self._reindexer = reindexer

    async def adapt_bank(self, request: api.AdaptBankRequest) -> api.AdaptBankResponse:
        catalog = self._catalog
        bank, layers = await self._adapted(request.name), self._layers(request)
        await self._indexer.wait(bank, bank.version)
        bank = await catalog.read(banks.current, bank)
        limits.require_between("the number of questions", len(request.questions), 0, limits.LABELLED_QUESTIONS)
        labelled, documents = await catalog.read(_usable, bank, request.questions)
        response = api.AdaptBankResponse(skipped_questions=len(request.questions) - len(labelled))
        sample = await catalog.read(log.sample, bank, samples.TUNE_TOKENS)
        tuning = await asyncio.to_thread(samples.tune_request, bank, sample, labelled, documents, self._model.templates)
        tests = sum(example.held_out for example in tuning.sample.examples)
        if len(sample) >= _LEAST_PASSAGES and 0 < tests < len(tuning.sample.examples):
            tuning.sample.layers[:] = layers
            tuning.choose, tuning.training_steps = _MOST_LAYERS * (not request.layers), _TRAINING_STEPS * request.train
            response.trials.extend(await self._tune(bank, tuning))
            response.held_out_questions, response.ranked_passages = tests, len(tuning.sample.passages)
        response.bank.CopyFrom(await self._statuses.of(await catalog.read(banks.current, bank)))
        return response

    async def export_router(self, request: api.ExportRouterRequest) -> Stream[api.ExportRouterResponse]:
        bank = await self._adapted(request.name)
        if not bank.router:
            raise NotFound(f"the bank {quoted(bank.name)} has no router yet")
        for piece in pieces(await self._catalog.read(banks.router, bank.router)):
            yield api.ExportRouterResponse(data=piece)

    async def import_router(self, requests: AsyncIterator[api.ImportRouterRequest]) -> api.ImportRouterResponse:
        catalog = self._catalog
        if (first := await anext(requests, None)) is None:
            raise InvalidArgument("ImportRouter needs at least one message")
        self._require_adapted()
        received = bytearray(first.data)
        async for request in requests:
            received += request.data
            limits.require_between("the size of a router", len(received), 0, limits.UPLOAD_BYTES)
        data = bytes(received)
        if RouterHeader.read(data).weights not in ("", (await self._directory.fingerprint()).weights):
            raise Mismatch(f"the router was fitted to another model than {self._model.checkpoint.name}")
        await self._nodes.check_router(data)

        name, chosen = bank_name(first.name), _shaped(first.settings, data)
        bank = await catalog.read(banks.find, name)
        if bank is None or not (bank.next_number or bank.router):
            await catalog.write(banks.set_router, await self._directory.create(name, chosen), data)
        bank = await catalog.read(banks.get, name)
        await self._adopt(bank, chosen, data)
        return api.ImportRouterResponse(bank=await self._statuses.of(await catalog.read(banks.current, bank)))

    async def _tune(self, bank: Bank, request: node.TuneRouterRequest) -> list[api.RouterTrial]:
        state, total = self._indexer.states[bank.uuid], samples.tokens_of(request.sample)

        def report(done: int) -> None:
            state.progress = api.Progress(stage="adapting", done_tokens=done, total_tokens=total)

        try:
            trials, data = await self._nodes.tune_router(request, report)
        finally:
            state.progress = None
        if data:
            await self._adopt(bank, _shaped(api.BankSettings(), data), fitted_to(bank, data))
        elif await self._routers.outgrown(bank):
            # It has proved itself at this size. Its matrices stay, so nothing needs encoding.
            data = fitted_to(bank, await self._catalog.read(banks.router, bank.router))
            await self._catalog.write(banks.set_router, bank, data, bank.router)
        return trials

    async def _adopt(self, bank: Bank, chosen: api.BankSettings, router: bytes) -> None:
        checkpoint, serves = self._model.checkpoint, self._directory.serves(bank)
        settings = (bank.settings if serves else BankSettings.defaults(checkpoint)).overridden_by(chosen, checkpoint)
        if not serves or (bank.router, bank.settings) != (router_hash(router), settings):
            await self._reindexer.rebuild(bank, settings, router=router)

    async def _adapted(self, name: str) -> Bank:
        self._require_adapted()
        bank = await self._directory.bank(name or DEFAULT_BANK)
        self._directory.require_served(bank)
        if not bank.version and not bank.router:
            raise NotFound(f"the bank {quoted(bank.name)} has no documents to fit a router on")
        return bank

    def _require_adapted(self) -> None:
        if self._model.checkpoint.native:
            raise InvalidArgument(f"{self._model.checkpoint.name} is native, and keeps its own router")

    def _layers(self, request: api.AdaptBankRequest) -> list[int]:
        checkpoint = self._model.checkpoint
        if request.layers and request.HasField("max_layer"):
            raise InvalidArgument("give either the router's layers or the last that may be chosen")
        last = request.max_layer if request.HasField("max_layer") else last_cheap_layer(checkpoint)
        for layer in (*request.layers, last):
            limits.require_between("a router layer", layer, 0, checkpoint.depth - 1)
        return sorted(set(request.layers)) or list(range(last + 1))


def _shaped(settings: api.BankSettings, router: bytes) -> api.BankSettings:
    header = RouterHeader.read(router)
    shaped = api.BankSettings()
    shaped.CopyFrom(settings)
    shaped.router_layers[:], (_, shaped.router_heads, shaped.router_head_dim) = header.layers, header.shape
    return shaped


def _usable(
    db: Connection, bank: Bank, questions: Sequence[api.LabelledQuestion]
) -> tuple[list[api.LabelledQuestion], dict[str, list[Passage]]]:
    """Those whose documents the bank has, as far as there is room, and those documents' passages."""
    usable, documents, room = [], dict[str, list[Passage]](), _LABELLED_CHARACTERS
    for question in questions:
        Question(question.question)
        limits.require_between("the documents that a question needs", len(question.relevant), 0, limits.TOP_K)
        new = {id: reading.passages_of(db, bank, [id]) for id in question.relevant if id not in documents}
        size = sum(len(passage.text) for passages in new.values() for passage in passages)
        if question.relevant and all(new.values()) and size <= room:
            usable.append(question)
            documents |= new
            room -= size
    if questions and len(usable) < _LEAST_QUESTIONS:
        raise InvalidArgument(
            f"adapting to questions needs {_LEAST_QUESTIONS} whose relevant documents are in the bank, "
            f"and {len(usable)} of these {len(questions)} are such"
        )
    return usable, documents
