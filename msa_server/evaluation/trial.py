"""Puts questions to a bank, by its own routing or with a baseline's passages, and scores what comes back."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

from msa_core.errors import InvalidArgument, MsaError, Unavailable, quoted
from msa_core.proto import api
from msa_core.runtime.tasks import all_of
from msa_server.evaluation import metrics
from msa_server.evaluation.judge import Judge
from msa_server.evaluation.report import Scores
from msa_server.evaluation.retrievers import Retriever
from msa_server.files.questions import Case
from msa_server.progress import Bars
from msa_server.services import Api
from msa_server.terminal import say

# Enough passages to find sixteen documents among, even if each has several.
_HITS = 128


@dataclass(frozen=True)
class Trial:
    gateway: Api
    cases: Sequence[Case]
    # Every request is this with a question, so baselines have the same model, prompt and budgets.
    request: api.AskRequest
    answering: bool
    # Our answers have the best sentence repeated, and so the baselines' have too.
    highlights: bool
    concurrency: int
    judge: Judge | None
    bars: Bars

    async def with_ids(self) -> Self:
        """Finds the documents that the MSA authors' files name by their text. An index is an id already."""
        wanted = {text for case in self.cases for text in case.references}
        if not wanted:
            return self
        ids: dict[str, str] = {}
        async with aclosing(self.gateway.list_documents(api.ListDocumentsRequest(bank=self.request.bank))) as pages:
            async for page in pages:
                for document in page.documents:
                    for key in wanted.intersection((document.text, document.id)):
                        ids.setdefault(key, document.id)
        if absent := len(wanted - ids.keys()):
            say(f"warning: {absent:,} of the {len(wanted):,} referenced documents aren't in the bank, and are missed")
        named = [case.relevant + [ids.get(text, text) for text in case.references] for case in self.cases]
        return replace(self, cases=[replace(c, relevant=ids) for c, ids in zip(self.cases, named, strict=True)])

    async def ours(self) -> Scores:
        scores, asked, notices = Scores(), self.request, set[str]()
        template = api.SearchRequest(bank=asked.bank, limit=_HITS, routing=asked.routing, filter=asked.filter)
        template.routing.ClearField("selections")
        rounds = asked.max_rounds if asked.HasField("max_rounds") else None

        async def search(index: int) -> None:
            request = api.SearchRequest(question=self.cases[index].question, explain=True, max_rounds=rounds)
            request.MergeFrom(template)
            response = await self.gateway.search(request)
            notices.update(response.notices)
            self._score_ranking(scores, index, [hit.id for hit in response.hits])
            self._score_ranking(scores, index, [hit.id for hit in response.router_hits], "router_")
            self._score_rounds(scores, index, response.rounds)

        await self._each("Searching", search, [index for index, case in enumerate(self.cases) if case.relevant])
        for notice in sorted(notices):
            say(f"warning: {notice}")
        await self._answer(scores, "Answering", None)
        return scores

    async def without_documents(self) -> dict[int, Scores]:
        await self._answer(scores := Scores(), "Answering without documents", [[] for _ in self.cases])
        return {0: scores}

    async def baseline(
        self, name: str, index_of: Callable[[Sequence[str]], Retriever], counts: Sequence[int]
    ) -> dict[int, Scores]:
        """By the number of passages in the prompt. It ranks the bank's own passages."""
        listing = self.gateway.list_documents(api.ListDocumentsRequest(bank=self.request.bank, passages=True))
        passages = [passage async for page in listing for passage in page.passages]
        if not passages:
            raise InvalidArgument(f"the bank {quoted(self.request.bank)} has no passages for {name} to rank")
        retriever = await asyncio.to_thread(index_of, [f"{p.title}\n{p.text}".strip() for p in passages])
        rankings = []
        for case in self.cases:
            rankings.append(await asyncio.to_thread(retriever.rank, case.question, max(_HITS, *counts)))
            self.bars.show(f"Searching with {name}", len(rankings), len(self.cases))
        ranked = Scores()
        for index, ranking in enumerate(rankings):
            if self.cases[index].relevant:
                self._score_ranking(ranked, index, [passages[at].id for at in ranking])
        runs = {count: deepcopy(ranked) for count in (counts if self.answering else [0])}
        for count, scores in runs.items():
            chosen = [[passages[at].number for at in ranking[:count]] for ranking in rankings]
            await self._answer(scores, f"Answering with {name}'s best {count}", chosen)
        return runs

    async def _answer(self, scores: Scores, label: str, selections: Sequence[Sequence[int]] | None) -> None:
        indices = [index for index, case in enumerate(self.cases) if case.answers and self.answering]
        batch, replies = api.BatchAskRequest(concurrency=self.concurrency), {}
        for index in indices:
            request = batch.requests.add()
            request.CopyFrom(self.request)
            request.question, request.explain = self.cases[index].question, True
            if selections is not None:
                request.routing.highlight = self.highlights
                request.routing.selections.CopyFrom(api.Selections(numbers=selections[index]))
        async with aclosing(self.gateway.batch_ask(batch)) as responses:
            async for response in responses:
                index = indices[response.index]
                if response.HasField("failure"):
                    raise MsaError(f"{quoted(self.cases[index].question)} failed: {response.failure.message}")
                self._score_answer(scores, index, response.answer)
                replies[index] = response.answer.text
                self.bars.show(label, len(replies), len(indices))
        if self.judge:
            await self._mark(self.judge, scores, replies)

    async def _mark(self, judge: Judge, scores: Scores, replies: Mapping[int, str]) -> None:
        failures = []

        async def mark(index: int) -> None:
            case = self.cases[index]
            try:
                scores.metrics["judge"][index] = await judge.mark(case.question, case.answers, replies[index])
            except Unavailable as error:
                failures.append(error)

        await self._each("Judging", mark, list(replies))
        if failures:
            say(f"warning: {len(failures):,} of {len(replies):,} answers are left out of `judge`: {failures[0]}")

    async def _each(self, label: str, work: Callable[[int], Awaitable[None]], indices: Sequence[int]) -> None:
        slots, done = asyncio.Semaphore(self.concurrency), 0

        async def one(index: int) -> None:
            nonlocal done
            async with slots:
                await work(index)
            done += 1
            self.bars.show(label, done, len(indices))

        await all_of(map(one, indices))

    def _score_ranking(self, scores: Scores, index: int, ids: list[str], prefix: str = "") -> None:
        relevant = self.cases[index].relevant
        for k in metrics.RECALL_AT:
            scores.metrics[f"{prefix}recall@{k}"][index] = metrics.recall(ids, relevant, k)
        scores.metrics[f"{prefix}mrr"][index] = metrics.reciprocal_rank(ids, relevant)

    def _score_rounds(self, scores: Scores, index: int, rounds: Iterable[api.Round]) -> None:
        for number, routed in enumerate(rounds):
            for selection in routed.selections:
                ids = [hit.id for hit in selection.hits]
                recall = metrics.recall(ids, self.cases[index].relevant, len(ids))
                scores.selections[number, selection.layer][index] = recall

    def _score_answer(self, scores: Scores, index: int, answer: api.Answer) -> None:
        case, cited = self.cases[index], [citation.id for citation in answer.citations]
        abstained = answer.finish_reason == api.FINISH_REASON_NOTHING_RELEVANT
        for metric in (metrics.contains, metrics.f1, metrics.exact_match):
            scores.metrics[metric.__name__][index] = 0.0 if abstained else metric(answer.text, case.answers)
        scores.metrics["abstained"][index] = abstained
        scores.metrics["unsupported"][index] = bool(answer.unsupported)
        scores.metrics["passages"][index] = len(cited)
        if case.relevant:
            scores.metrics["citation_precision"][index] = metrics.precision(cited, case.relevant)
            scores.metrics["citation_recall"][index] = metrics.recall(cited, case.relevant, len(cited))
            self._score_rounds(scores, index, answer.rounds)
