"""Measures how often questions are declined, or their answers marked, when the bank holds an answer and when not."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Sequence
from statistics import fmean

from msa_core.errors import MsaError, quoted
from msa_core.proto import api
from msa_server.client.uploading import streamed
from msa_server.evaluation.report import Scores
from msa_server.evaluation.trial import Trial
from msa_server.files.questions import Case

# The documents that questions need are taken out so many at a time, so that the bank keeps most of its subjects.
_FOLDS = 4


async def declining(trial: Trial, ours: Scores, others: Sequence[Case]) -> dict[str, float | None]:
    """`ours` has the answers to the trial's own questions, and `others` are on other subjects."""
    metrics = ours.metrics
    answerable = [metrics["abstained"][index] or marked for index, marked in metrics["unsupported"].items()]
    strangers = await _answers(trial, trial.request.bank, others, "Asking of other subjects")
    taken_out = await _without_their_documents(trial)
    return {
        "other_subjects_declined": _mean([_is_declined(answer) for answer in strangers]),
        "taken_out_declined_or_marked": _mean([_is_declined(each) or bool(each.unsupported) for each in taken_out]),
        "answerable_declined_or_marked": _mean(answerable),
    }


async def _without_their_documents(trial: Trial) -> list[api.Answer]:
    cases = [case for case in trial.cases if case.relevant]
    fold_of = {id: index % _FOLDS for index, id in enumerate(dict.fromkeys(case.relevant[0] for case in cases))}
    gateway = trial.gateway
    listing = gateway.list_documents(api.ListDocumentsRequest(bank=trial.request.bank))
    documents = {document.id: document async for page in listing for document in page.documents}
    answers = []
    async with _scratch_bank(trial) as bank:
        absent = set(documents)
        for fold in sorted(set(fold_of.values())):
            own = [case for case in cases if fold_of[case.relevant[0]] == fold]
            needed = {id for case in own for id in case.relevant if id in documents}
            returning = [document for id, document in documents.items() if id in absent and id not in needed]
            await gateway.put_documents(streamed(api.PutDocumentsRequest(bank=bank), returning))
            await gateway.delete_documents(api.DeleteDocumentsRequest(bank=bank, ids=needed - absent))
            absent = needed
            answers += await _answers(trial, bank, own, f"Asking without their documents, part {fold + 1}")
    return answers


@contextlib.asynccontextmanager
async def _scratch_bank(trial: Trial) -> AsyncIterator[str]:
    """An empty bank with the settings of the trial's, which itself is never changed."""
    gateway = trial.gateway
    banks = (await gateway.list_banks(api.ListBanksRequest())).banks
    settings = next((bank.settings for bank in banks if bank.name == trial.request.bank), None)
    name = f"eval-{secrets.token_hex(4)}"
    await gateway.create_bank(api.CreateBankRequest(name=name, settings=settings))
    try:
        yield name
    finally:
        await asyncio.shield(gateway.delete_bank(api.DeleteBankRequest(name=name)))


async def _answers(trial: Trial, bank: str, cases: Sequence[Case], label: str) -> list[api.Answer]:
    batch = api.BatchAskRequest(concurrency=trial.concurrency)
    for case in cases:
        request = batch.requests.add()
        request.CopyFrom(trial.request)
        request.question = case.question
        request.bank = bank
    answers = []
    async with contextlib.aclosing(trial.gateway.batch_ask(batch)) as responses:
        async for response in responses:
            if response.HasField("failure"):
                raise MsaError(f"{quoted(cases[response.index].question)} failed: {response.failure.message}")
            answers.append(response.answer)
            trial.bars.show(label, len(answers), len(cases))
    return answers


def _is_declined(answer: api.Answer) -> bool:
    return answer.finish_reason == api.FINISH_REASON_NOTHING_RELEVANT


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
