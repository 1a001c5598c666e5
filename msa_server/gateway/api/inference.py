"""The public inference calls."""

import asyncio
import time
from collections import deque
from contextlib import ExitStack, aclosing

from msa_core.errors import Exhausted, InvalidArgument, describe, reported
from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_core.runtime.precedence import Precedence
from msa_core.runtime.tasks import cancel
from msa_server import limits
from msa_server.gateway.access.admission import Admission
from msa_server.gateway.answering import raw
from msa_server.gateway.answering.meter import Meter
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.run import Runs
from msa_server.gateway.answering.strategy import Strategies
from msa_server.gateway.api import requests, responses
from msa_server.gateway.monitoring import Monitor
from msa_server.gateway.text.model import ServedModel

_DEFAULT_CONCURRENCY = 16
_DEFAULT_HITS = 16
# A batch starts requests this many times its concurrency past one that is slow to finish.
_LOOKAHEAD = 8
_BATCH_PATIENCE_SECONDS = 60


class InferenceCalls:
    def __init__(
        self,
        model: ServedModel,
        strategies: Strategies,
        runs: Runs,
        monitor: Monitor,
        admission: Admission,
        questions: Precedence,
    ) -> None:
        self._model = model
        self._strategies = strategies
        self._runs = runs
        self._monitor = monitor
        self._admission = admission
        self._questions = questions

    async def ask(self, request: api.AskRequest) -> Stream[api.AskResponse]:
        with self._admission.admitting():
            meter = Meter(self._monitor, self._questions, self._model.checkpoint.depth)
            question = requests.read_question(request)
            await self._model.require_within_context("the prompt", question.flattened)
            modes = requests.read_modes(request, self._model.checkpoint)
            strategy = await self._strategies.open(requests.read_scope(request, request.cache_salt))
            with strategy.view.pinned():
                run = await self._runs.begin(strategy.fitted(modes), meter)
                writer = responses.AskWriter(question, strategy.view, run, request.explain)
                async with aclosing(writer.messages(strategy.answer(question, run))) as messages:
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
        with self._admission.admitting(), self._questions.urgent():
            await self._model.require_within_context("the prompt", question.text)
            strategy = await self._strategies.open(requests.read_scope(request, request.cache_salt))
            with strategy.view.pinned():
                found = await strategy.search(question, count)
                return await responses.search_message(strategy.view, found, request.explain)

    async def generate(self, request: api.GenerateRequest) -> Stream[api.GenerateResponse]:
        with self._admission.admitting(), ExitStack() as stack:
            meter = Meter(self._monitor, self._questions, self._model.checkpoint.depth)
            modes = requests.read_modes(request, self._model.checkpoint)
            given = requests.read_raw_prompt(request, self._model.checkpoint)
            view = None
            if request.HasField("memory"):
                view = (await self._strategies.open(requests.read_scope(request.memory, request.cache_salt))).view
                stack.enter_context(view.pinned())
            run = await self._runs.begin(modes, meter)
            writer = responses.GenerateWriter(view, run)
            async with aclosing(writer.messages(raw.generate(given, view, run))) as messages:
                async for message in messages:
                    yield message

    async def _answer_when_admitted(self, request: api.AskRequest) -> api.Answer:
        """A batch's caller can't send one question again, so it waits out an overload for a while."""
        give_up = time.monotonic() + _BATCH_PATIENCE_SECONDS
        while True:
            try:
                async with aclosing(self.ask(request)) as events:
                    return [event async for event in events][-1].answer
            except Exhausted as error:
                if time.monotonic() + error.retry_seconds > give_up:
                    raise
                await asyncio.sleep(error.retry_seconds or 1.0)

    async def _answer(self, index: int, request: api.AskRequest, slots: asyncio.Semaphore) -> api.BatchAskResponse:
        try:
            async with slots:
                return api.BatchAskResponse(index=index, answer=await self._answer_when_admitted(request))
        except Exception as error:
            failure = reported(error, "a question of a batch")
            return api.BatchAskResponse(
                index=index, failure=api.Failure(code=failure.code.value[0], message=describe(failure))
            )
