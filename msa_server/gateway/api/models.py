"""The public calls that change the model."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import InvalidArgument, Mismatch, MsaError, NotFound, quoted
from msa_core.proto import api
from msa_server import limits
from msa_server.gateway.catalog import banks, model_change, twins
from msa_server.gateway.catalog.banks import Stage
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.dialects import EVERYTHING
from msa_server.gateway.catalog.model_change import Model, ModelChange, Phase
from msa_server.gateway.catalog.twins import Standing
from msa_server.gateway.changing.changer import Changer
from msa_server.gateway.changing.models import ServedModels
from msa_server.gateway.nodes.discovery import Discovery
from msa_server.progress import open_checkpoint

_POLL_SECONDS = 0.1


class ModelCalls:
    def __init__(self, catalog: Database, models: ServedModels, changer: Changer) -> None:
        self._catalog = catalog
        self._models = models
        self._changer = changer

    async def get_models(self, request: api.GetModelsRequest) -> api.GetModelsResponse:
        return api.GetModelsResponse(models=await self._report())

    async def add_model(self, request: api.AddModelRequest) -> api.AddModelResponse:
        await self._models.refresh()
        was_changing = self._models.next is not None
        await self._catalog.write(EVERYTHING, twins.begin, await self._change_for(request))
        try:
            await self._models.refresh()
        except MsaError:
            if not was_changing:
                await self._catalog.write(EVERYTHING, twins.cancel)
            raise
        self._changer.rounds.wake()
        if not request.background:
            await self._until(self._is_ready, "the model is added, but isn't ready")
        return api.AddModelResponse(models=await self._report())

    async def shift_traffic(self, request: api.ShiftTrafficRequest) -> api.ShiftTrafficResponse:
        if not 0 <= request.share <= 1:
            raise InvalidArgument(f"a share must be between 0 and 1, not {request.share:g}")
        limits.require_between("the number of banks", len(request.banks), 0, limits.BATCH)
        await self._catalog.write(EVERYTHING, twins.shift, request.share, request.banks)
        return api.ShiftTrafficResponse(models=await self._report())

    async def retire_model(self, request: api.RetireModelRequest) -> api.RetireModelResponse:
        async def is_done() -> bool:
            await self._models.refresh()
            return self._models.next is None

        await self._models.refresh()
        change = await self._under_way()
        if change.phase == Phase.TRIAL:
            await self._until(self._is_ready, "nothing is retired")
        await self._catalog.write(EVERYTHING, twins.retire)
        await self._until(is_done, "the retirement goes on, but is stuck")
        await self._await_erased(change.old)
        return api.RetireModelResponse(models=await self._report())

    async def cancel_model(self, request: api.CancelModelRequest) -> api.CancelModelResponse:
        change = await self._catalog.write(EVERYTHING, twins.cancel)
        await self._models.refresh()
        await self._await_erased(change.new)
        return api.CancelModelResponse(models=await self._report())

    async def _change_for(self, request: api.AddModelRequest) -> ModelChange:
        if not request.model.strip():
            raise InvalidArgument("name the model to add")
        limits.require_short("a model's name", request.model, limits.SOURCE_CHARACTERS)
        limits.require_between("the number of its nodes", len(request.nodes), 0, limits.CONCURRENCY)
        Discovery.require_targets(request.nodes)
        checkpoint = await asyncio.to_thread(open_checkpoint, request.model, request.revision or None)
        new = Model(await asyncio.to_thread(Fingerprint.of, checkpoint), checkpoint.revision)
        current = self._models.current
        if new.matches(current.cluster.fingerprint):
            raise InvalidArgument(f"{quoted(request.model)} is the model that is served already")
        old = Model(current.model.fingerprint, current.model.checkpoint.revision)
        return ModelChange(old, new, list(request.nodes))

    async def _under_way(self) -> ModelChange:
        change = await self._catalog.read(model_change.read)
        if not change or not change.is_under_way:
            raise NotFound("no change of model is under way; `msa model add` begins one")
        return change

    async def _is_ready(self) -> bool:
        standings = await self._catalog.read(twins.standings, await self._under_way())
        for standing in standings:
            if standing.failed:
                raise Mismatch(f"the bank {quoted(standing.bank.name)} isn't ready: {self._problem_of(standing)}")
        if not (new := self._models.next):
            return False
        for role in ("prefill", "decode"):
            await new.cluster.require(role)
        return all(standing.ready for standing in standings)

    async def _until(self, done: Callable[[], Awaitable[bool]], consequence: str) -> None:
        began = time.monotonic()

        async def polled() -> bool:
            self._changer.rounds.wake()
            await asyncio.sleep(_POLL_SECONDS)
            self._changer.raise_if_stuck(began, consequence)
            try:
                return await done()
            except MsaError as error:
                raise type(error)(f"{consequence}: {error}") from None

        with self._models.held():
            await self._models.all[-1].keeper.until(polled, consequence)

    async def _await_erased(self, model: Model) -> None:
        """Its banks are discarded once no request on any gateway reads them."""

        async def is_erased() -> bool:
            stored = await self._catalog.read(banks.every)
            return not any(bank.stage == Stage.RETIRED and model.matches(bank.fingerprint) for bank in stored)

        await self._until(is_erased, f"what {model.name} encoded isn't erased yet")

    async def _report(self) -> api.Models:
        change = await self._catalog.read(model_change.read)
        if not change or not change.is_under_way:
            await self._models.refresh()
            return api.Models(current=self._models.current.model.checkpoint.name)
        new = self._models.next
        gap = new.cluster.gap() if new else "this gateway hasn't opened it yet"
        report = api.Models(
            current=change.old.name,
            next=change.new.name,
            share=change.share_of(None),
            retiring=change.phase == Phase.RETIRING,
            problem=str(self._changer.rounds.trouble.error or gap or ""),
        )
        for standing in await self._catalog.read(twins.standings, change):
            name = standing.bank.name
            problem = self._problem_of(standing)
            report.banks.add(name=name, share=change.share_of(name), ready=standing.ready, problem=problem)
        return report

    def _problem_of(self, standing: Standing) -> str:
        if standing.failed:
            return f"{standing.failed} of its passages couldn't be encoded; the log says why"
        new, twin = self._models.next, standing.twin
        if new and twin:
            return str(new.keeper.troubles[twin.uuid]) or str(new.indexer.states[twin.uuid].trouble)
        return str(self._changer.troubles.get(standing.bank.name, ""))
