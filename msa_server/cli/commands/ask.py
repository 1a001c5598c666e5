"""`msa ask` and `msa search`."""

from contextlib import aclosing
from pathlib import Path
from typing import Annotated

import typer

from msa_core.errors import InvalidArgument, MsaError
from msa_core.proto import api
from msa_server.cli.options.asking import AskOptions, RoutingOptions
from msa_server.cli.options.flags import flag
from msa_server.cli.options.shared import Json, Target, count
from msa_server.cli.output.answers import conclude, source, stream_answer
from msa_server.cli.output.formats import answer_json, hit_json, print_json
from msa_server.cli.target import open_target
from msa_server.files.questions import read_questions
from msa_server.services import Api
from msa_server.terminal import safe, say


async def ask(
    *,
    question: Annotated[list[str] | None, typer.Argument(help="One or more questions, each in quotes.")] = None,
    questions: Annotated[Path | None, flag("A JSON or JSON Lines file of questions.")] = None,
    as_json: Json = False,
    options: AskOptions,
    target: Target,
) -> None:
    """Answer questions, with citations."""
    if bool(question) == bool(questions):
        raise InvalidArgument("give either questions as arguments or --questions FILE")
    texts = [case.question for case in read_questions(questions)] if questions else question or []
    if len(texts) == 1:
        _require_text(texts[0])
    async with open_target(target) as gateway:
        if len(texts) == 1 and not as_json:
            request = options.request(texts[0], target.bank)
            if unmet := _unmet_constraint(request, await stream_answer(gateway, request)):
                raise MsaError(unmet)
        else:
            await _batch(gateway, options.batch(texts, target.bank), as_json)


async def search(
    *,
    question: Annotated[str, typer.Argument(help="What to look for.")],
    limit: Annotated[int, count("The most passages to list.")] = 16,
    as_json: Json = False,
    options: RoutingOptions,
    target: Target,
) -> None:
    """Rank the passages for a question, without answering it."""
    _require_text(question)
    async with open_target(target) as gateway:
        response = await gateway.search(options.search(question, target.bank, limit))
    for notice in response.notices:
        say(f"note: {notice}")
    if as_json:
        hits, missing = list(map(hit_json, response.hits)), list(response.missing_shards)
        print_json({"hits": hits, "notices": list(response.notices), "missing_shards": missing})
        return
    for hit in response.hits:
        print(f"{hit.score:7.3f}  {source(hit)}")


def _require_text(question: str) -> None:
    """The gateway checks too, but only after a model has loaded."""
    if not question.strip():
        raise InvalidArgument("the question is empty")


def _unmet_constraint(request: api.AskRequest, answer: api.Answer) -> str:
    """Why a program that parses the answer can't, if it can't."""
    if not request.decoding.WhichOneof("constraint") or answer.finish_reason == api.FINISH_REASON_STOP:
        return ""
    return f"there is no answer of the form asked for: {answer.finish_note}"


async def _batch(gateway: Api, request: api.BatchAskRequest, as_json: bool) -> None:
    # By the question's index.
    failures: dict[int, str] = {}
    noticed: set[str] = set()
    async with aclosing(gateway.batch_ask(request)) as responses:
        async for response in responses:
            question, answer = request.requests[response.index].question, response.answer
            for notice in set(answer.notices) - noticed:
                say(f"note: {notice}")
                noticed.add(notice)
            if failed := response.HasField("failure"):
                failures[response.index] = response.failure.message
            elif unmet := _unmet_constraint(request.requests[response.index], answer):
                failures[response.index] = unmet
            if as_json:
                print_json({"question": question, "error": response.failure.message} if failed else answer_json(answer))
            elif failed:
                print(f"> {safe(question)}\n(failed: {safe(response.failure.message)})\n", flush=True)
            else:
                print(f"> {safe(question)}\n{safe(answer.text)}", end="")
                conclude(answer)
                print(flush=True)
    if failures:
        first, total = min(failures), len(request.requests)
        which = f"{len(failures)} of {total} questions failed; question {first + 1}: " if total > 1 else ""
        raise MsaError(which + failures[first])
