"""The public inference calls."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import ExitStack, aclosing, asynccontextmanager
from typing import NamedTuple

from msa_core.errors import Exhausted, InvalidArgument, OverQuota, describe, reported
from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_core.runtime.precedence import Precedence
from msa_core.runtime.tasks import cancel
from msa_server import limits
from msa_server.gateway import monitoring
from msa_server.gateway.access.admission import Admission
from msa_server.gateway.access.keyring import key_name
from msa_server.gateway.access.ledger import Ledger
from msa_server.gateway.answering import raw
from msa_server.gateway.answering.calling import with_calls
from msa_server.gateway.answering.meter import Meter
from msa_server.gateway.answering.question import Question
from msa_server.gateway.api import requests, responses
from msa_server.gateway.api.conversations import read_offer
from msa_server.gateway.api.memories import MemoryCalls
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.changing.models import ServedModels
from msa_server.gateway.changing.traffic import Traffic, Wish
from msa_server.gateway.monitoring import Monitor
from msa_server.gateway.serving import Serving

_DEFAULT_CONCURRENCY = 16
_DEFAULT_HITS = 16
# A batch starts requests this many times its concurrency past one that is slow to finish.
_LOOKAHEAD = 8
_BATCH_PATIENCE_SECONDS = 60


class _Admitted(NamedTuple):
    serving: Serving
    bank: Bank | None
    meter: Meter


class InferenceCalls:
    def __init__(
        self,
        models: ServedModels,
        traffic: Traffic,
        memories: MemoryCalls,
        monitor: Monitor,
        ledger: Ledger,
        admission: Admission,
        questions: Precedence,
    ) -> None:
        self._models = models
        self._traffic = traffic
        self._memories = memories
        self._monitor = monitor
        self._ledger = ledger
        self._admission = admission
        self._questions = questions

    async def ask(self, request: api.AskRequest) -> Stream[api.AskResponse]:
        remembers = request.HasField("remember")
        if remembers:
            self._memories.require_keepable(request)
        async with aclosing(self._ask(request)) as messages:
            async for message in messages:
                if remembers and message.HasField("answer"):
                    message.answer.remembered.extend(await self._memories.keep_exchange(request, message.answer))
                yield message

    async def _ask(self, request: api.AskRequest) -> Stream[api.AskResponse]:
        self._ledger.require_tokens()
        async with self._admitted(requests.read_wish(request)) as (serving, bank, meter):
            offer = read_offer(request.tools, serving.model, by_template=bool(bank and bank.settings.adapted))
            question = requests.read_question(request, serving.model, offer)
            await serving.model.require_within_context("the prompt", question.flattened)
            modes = requests.read_modes(request, serving.model, offer)
            strategy = await serving.strategies.open(requests.read_scope(request, request.cache_salt), bank)
            with strategy.view.pinned():
                run = await serving.runs.begin(strategy.fitted(modes), meter)
                writer = responses.AskWriter(question, strategy.view, run, request.explain)
                events = with_calls(strategy.answer(question, run), offer.use)
                async with aclosing(writer.messages(events, offer.notices)) as messages:
                    async for message in messages:
                        yield message

    async def batch_ask(self, request: api.BatchAskRequest) -> Stream[api.BatchAskResponse]:
        concurrency = request.concurrency if request.HasField("concurrency") else _DEFAULT_CONCURRENCY
        limits.require_between("the number of questions", len(request.requests), 0, limits.BATCH)
        slots = asyncio.Semaphore(limits.require_between("concurrency", concurrency, 1, limits.CONCURRENCY))
        started: deque[asyncio.Task[api.BatchAskResponse]] = deque()
        try:
            for index, ask in enumerate(request.requests):
                started.append(asyncio.create_task(self._answer(index, ask, slots)))
                if len(started) == concurrency * _LOOKAHEAD:
                    yield await started.popleft()
            while started:
                yield await started.popleft()
        finally:
            await cancel(*started)

    async def search(self, request: api.SearchRequest) -> api.SearchResponse:
        question = Question(request.question, request.max_rounds if request.HasField("max_rounds") else 2)
        count = request.limit if request.HasField("limit") else _DEFAULT_HITS
        limits.require_between("limit", count, 1, limits.SEARCH_HITS)
        if request.routing.HasField("selections"):
            raise InvalidArgument("Search routes, so it can't take selections")
        async with self._admitted(requests.read_wish(request)) as (serving, bank, meter):
            with meter.prefilling():
                await serving.model.require_within_context("the prompt", question.text)
                strategy = await serving.strategies.open(requests.read_scope(request, request.cache_salt), bank)
                with strategy.view.pinned():
                    found = await strategy.search(question, count)
                    response = await responses.search_message(strategy.view, found, request.explain)
            meter.finish_search()
            return response

    async def generate(self, request: api.GenerateRequest) -> Stream[api.GenerateResponse]:
        self._ledger.require_tokens()
        async with self._admitted(requests.read_wish(request)) as (serving, bank, meter):
            offer = read_offer(request.chat.tools, serving.model)
            modes = requests.read_modes(request, serving.model, offer)
            given = requests.read_raw_prompt(request, serving.model, offer)
            with ExitStack() as stack:
                view = None
                if bank:
                    scope = requests.read_scope(request.memory, request.cache_salt)
                    view = (await serving.strategies.open(scope, bank)).view
                    stack.enter_context(view.pinned())
                run = await serving.runs.begin(modes, meter)
                writer = responses.GenerateWriter(view, run)
                events = with_calls(raw.generate(given, view, run), offer.use)
                async with aclosing(writer.messages(events, offer.notices)) as messages:
                    async for message in messages:
                        yield message

    async def tokenize(self, request: api.TokenizeRequest) -> api.TokenizeResponse:
        model = self._models.current.model
        given = requests.read_text_to_tokenize(request, model, read_offer(request.chat.tools, model))

        def split() -> api.TokenizeResponse:
            token_ids = raw.tokenize(model, given).ids
            pieces = model.tokenizer.vocabulary_entries(token_ids) if request.with_pieces else []
            return api.TokenizeResponse(
                token_ids=token_ids, pieces=pieces, max_model_len=model.checkpoint.max_positions
            )

        with self._admission.admitting():
            return await model.text_work.run(split, len(given.text))

    async def detokenize(self, request: api.DetokenizeRequest) -> api.DetokenizeResponse:
        model, token_ids = self._models.current.model, request.token_ids
        limits.require_between("the number of tokens", len(token_ids), 0, limits.PROMPT_CHARACTERS)

        def spell() -> str:
            model.checkpoint.require_tokens(token_ids)
            return model.tokenizer.decode(list(token_ids))

        with self._admission.admitting():
            return api.DetokenizeResponse(text=await model.text_work.run(spell, len(token_ids)) if token_ids else "")

    @asynccontextmanager
    async def _admitted(self, wish: Wish) -> AsyncIterator[_Admitted]:
        """One request, from its choice of model to its entries in the log and the usage, however it ends."""
        with self._admission.admitting(), self._models.held():
            meter = Meter(self._monitor, self._questions)
            serving, bank = await self._traffic.choose(wish)
            name = bank.name if bank else ""
            try:
                yield _Admitted(serving, bank, meter)
            finally:
                usage = meter.usage
                if meter.has_finished or usage.prompt_tokens:
                    self._ledger.count(name, usage.prompt_tokens, usage.completion_tokens)
                timings = {stage: round(value, 4) for stage, value in vars(meter.timings()).items()}
                monitoring.note(bank=name, model=serving.model.checkpoint.name, **vars(usage), **timings)

    async def _answer_when_admitted(self, request: api.AskRequest) -> api.Answer:
        """A batch's caller can't send one question again, so it waits out an overload for a while."""
        give_up = time.monotonic() + _BATCH_PATIENCE_SECONDS
        while True:
            try:
                async with aclosing(self.ask(request)) as events:
                    return [event async for event in events][-1].answer
            except Exhausted as error:
                if isinstance(error, OverQuota) or time.monotonic() + error.retry_seconds > give_up:
                    raise
                await asyncio.sleep(error.retry_seconds or 1.0)

    async def _answer(self, index: int, request: api.AskRequest, slots: asyncio.Semaphore) -> api.BatchAskResponse:
        try:
            async with slots:
                with self._monitor.calling("Ask", counted=False):
                    monitoring.note(key=key_name(), batch_index=index)
                    return api.BatchAskResponse(index=index, answer=await self._answer_when_admitted(request))
        except Exception as error:
            failure = reported(error, "a question of a batch")
            return api.BatchAskResponse(
                index=index, failure=api.Failure(code=failure.code.value[0], message=describe(failure))
            )
