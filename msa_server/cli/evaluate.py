"""`msa eval`."""

import asyncio
from collections.abc import Iterable
from contextlib import aclosing, closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from msa_core.errors import InvalidArgument, MsaError, quoted
from msa_core.proto import api
from msa_core.tasks import all_of
from msa_server import metrics
from msa_server.cli.commands import flag
from msa_server.cli.options import AskOptions, Json, Target, count
from msa_server.cli.output import print_json
from msa_server.cli.target import open_target
from msa_server.files.questions import Case, read_questions
from msa_server.progress import Bars
from msa_server.services import Api
from msa_server.terminal import say

# Enough passages to find sixteen documents among, even if each has several.
_HITS = 128
_ANSWER_METRICS = (metrics.contains, metrics.f1, metrics.exact_match)


async def evaluate(
    *,
    questions: Annotated[Path, flag('A JSON or JSON Lines file of {"question", "answers", "relevant"}.')],
    retrieval_only: Annotated[bool, flag("Score the search, and generate nothing.", "--retrieval-only")] = False,
    limit: Annotated[int | None, count("Use only the first N questions.")] = None,
    as_json: Json = False,
    options: AskOptions,
    target: Target,
) -> None:
    """Score retrieval and answers against a questions file."""
    cases = read_questions(questions)[:limit]
    to_find = [case for case in cases if case.relevant or case.references]
    to_answer = [case for case in cases if case.answers and not retrieval_only]
    if not to_find and not to_answer:
        keys = '"relevant"' if retrieval_only else '"relevant" or "answers"'
        raise InvalidArgument(f"no question in {questions} has {keys}, so there is nothing to score")
    async with open_target(target) as gateway:
        to_find = await _with_ids(gateway, to_find, target.bank)
        with closing(Bars()) as bars:
            rankings = await _search(gateway, to_find, options, target.bank, bars)
            replies = await _ask(gateway, to_answer, options, target.bank, bars)

    recall = {
        str(k): _mean(metrics.recall(ids, case.relevant, k) for ids, case in zip(rankings, to_find, strict=True))
        for k in metrics.RECALL_AT
    }
    answers = {
        metric.__name__: _mean(metric(reply, case.answers) for reply, case in zip(replies, to_answer, strict=True))
        for metric in _ANSWER_METRICS
    }
    # Nothing reranks the router's ranking, so the two recalls are one measurement.
    report: dict[str, Any] = {"questions": len(cases), "recall": recall, "router_recall": recall, **answers}
    if as_json:
        print_json(report)
        return
    print(f"{'questions':12} {len(cases)}")
    for name, value in ({f"recall@{k}": value for k, value in recall.items()} | answers).items():
        if value is not None:
            print(f"{name:12} {value:.3f}")


async def _with_ids(gateway: Api, cases: list[Case], bank: str) -> list[Case]:
    """Finds the documents that the reference's files name by their text. An index is an id already."""
    wanted = {text for case in cases for text in case.references}
    if not wanted:
        return cases
    ids: dict[str, str] = {}
    async with aclosing(gateway.list_documents(api.ListDocumentsRequest(bank=bank))) as pages:
        async for page in pages:
            for document in page.documents:
                for key in wanted.intersection((document.text, document.id)):
                    ids.setdefault(key, document.id)
    if absent := len(wanted - ids.keys()):
        say(f"warning: {absent:,} of the {len(wanted):,} referenced documents aren't in the bank, and count as missed")
    return [replace(case, relevant=case.relevant + [ids.get(text, text) for text in case.references]) for case in cases]


async def _search(gateway: Api, cases: list[Case], options: AskOptions, bank: str, bars: Bars) -> list[list[str]]:
    slots, done = asyncio.Semaphore(options.concurrency), 0

    async def search(case: Case) -> list[str]:
        nonlocal done
        async with slots:
            response = await gateway.search(options.routing.search(case.question, bank, _HITS))
        for notice in () if done else response.notices:
            say(f"warning: {notice}")
        done += 1
        bars.show("Searching", done, len(cases))
        return [hit.id for hit in response.hits]

    return await all_of(map(search, cases))


async def _ask(gateway: Api, cases: list[Case], options: AskOptions, bank: str, bars: Bars) -> list[str]:
    replies = []
    async with aclosing(gateway.batch_ask(options.batch([case.question for case in cases], bank))) as responses:
        async for response in responses:
            if response.HasField("failure"):
                raise MsaError(f"{quoted(cases[response.index].question)} failed: {response.failure.message}")
            replies.append(response.answer.text)
            bars.show("Answering", len(replies), len(cases))
    return replies


def _mean(values: Iterable[float]) -> float | None:
    scores = list(values)
    return fmean(scores) if scores else None
