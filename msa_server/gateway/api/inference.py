"""The public inference calls."""

import asyncio
import time
from collections import deque
from contextlib import aclosing

from msa_core.errors import Exhausted, InvalidArgument, describe, reported
from msa_core.proto import api
from msa_core.routing import selection_of
from msa_core.rpc.services import Stream
from msa_core.runtime.precedence import Precedence
from msa_core.runtime.tasks import cancel
from msa_server import limits
from msa_server.gateway.access.admission import Admission
from msa_server.gateway.answering import asking, raw
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.retrieval import retrieve
from msa_server.gateway.answering.run import Runs
from msa_server.gateway.answering.view import Views, search_hit_of
from msa_server.gateway.nodes.dispatch import Dispatcher

_DEFAULT_CONCURRENCY = 16
_DEFAULT_HITS = 16
# A batch starts requests this many times its concurrency past one that is slow to finish.
_LOOKAHEAD = 8
_BATCH_PATIENCE_SECONDS = 60


class InferenceCalls:
    def __init__(self, nodes: Dispatcher, views: Views, runs: Runs, requests: Admission, questions: Precedence) -> None:
        self._nodes = nodes
        self._views = views
        self._runs = runs
        self._requests = requests
        self._questions = questions

    async def ask(self, request: api.AskRequest) -> Stream[api.AskResponse]:
        with self._requests.admitting():
            began = time.perf_counter()
            question = Question.from_proto(request)
            view = await self._views.open(request.bank, request.routing, request.filter, request.cache_salt)
            with view.pinned():
                run = await self._runs.begin(request, view, began)
                async with aclosing(asking.answer(self._nodes, view, run, question, request.explain)) as events:
                    async for event in events:
                        yield event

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
        with self._requests.admitting(), self._questions.urgent():
            view = await self._views.open(request.bank, request.routing, request.filter, request.cache_salt)
            with view.pinned():
                found, response = await retrieve(self._nodes, view, question, count), api.SearchResponse()
                passages = await view.passages([hit.number for hit in found.hits])
                if request.explain:
                    routed = selection_of(0, found.routed)
                    await view.name_documents(routed, *(layer for each in found.rounds for layer in each.selections))
                    response = api.SearchResponse(rounds=found.rounds, router_hits=routed.hits)
        response.hits.extend(search_hit_of(passages[n], score) for n, score in found.hits if n in passages)
        response.notices.extend(view.notices + view.partial_notices())
        response.missing_shards.extend(sorted(view.missing_shards))
        return response

    async def generate(self, request: api.GenerateRequest) -> Stream[api.GenerateResponse]:
        with self._requests.admitting():
            began = time.perf_counter()
            memory, view = request.memory, None
            if request.HasField("memory"):
                view = await self._views.open(memory.bank, memory.routing, memory.filter)
            run = await self._runs.begin(request, view, began)
            async with aclosing(raw.generate(request, view, run)) as events:
                async for event in events:
                    yield event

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
