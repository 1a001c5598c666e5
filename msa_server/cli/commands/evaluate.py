"""`msa eval`."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, TypeVar

from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_server.cli import loading
from msa_server.cli.options.asking import AskOptions, RoutingOptions
from msa_server.cli.options.flags import flag
from msa_server.cli.options.scoring import Scoring
from msa_server.cli.options.shared import BankOptions, Json, Target, count
from msa_server.cli.output.formats import print_json
from msa_server.cli.output.scores import print_paper, print_report
from msa_server.cli.target import open_target
from msa_server.client.uploading import streamed
from msa_server.evaluation import paper
from msa_server.evaluation.needles import Haystack
from msa_server.files.questions import Case, read_questions
from msa_server.progress import watching
from msa_server.prose import prose
from msa_server.terminal import say

Options = TypeVar("Options", AskOptions, RoutingOptions, BankOptions)

_NEEDLES_ASKED = 100


async def evaluate(
    *,
    questions: Annotated[Path | None, flag('A JSON or JSON Lines file of {"question", "answers", "relevant"}.')] = None,
    needles: Annotated[int | None, count("Make a needle-in-a-haystack bank of so many tokens, and ask it.")] = None,
    haystack: Annotated[Path | None, flag("Documents to hide the needles in. Default: built-in prose.")] = None,
    paper_data: Annotated[
        Path | None, flag("Run the MSA paper's benchmarks, which are in this folder or are downloaded into it.")
    ] = None,
    benchmark: Annotated[list[str] | None, flag("Only this one of them. May be repeated.", metavar="NAME")] = None,
    limit: Annotated[int | None, count("Use only the first N questions, or ask for N needles (default 100).")] = None,
    as_json: Json = False,
    scoring: Scoring,
    target: Target,
) -> None:
    """Score retrieval and answers: on your questions, on needles, or on the MSA paper's benchmarks."""
    if sum(source is not None for source in (questions, needles, paper_data)) != 1:
        raise InvalidArgument("give one of --questions FILE, --needles TOKENS and --paper-data FOLDER")
    if (haystack and not needles) or (benchmark and not paper_data):
        raise InvalidArgument("--haystack goes with --needles, and --benchmark with --paper-data")
    if not questions and (target.local.corpus or target.local.bank.given_bank):
        raise InvalidArgument("--needles and --paper-data make their own banks, so they take no --corpus or --bank")
    async with scoring.judge() as judge:
        if judge:
            await judge.check()
    if paper_data:
        results = await _paper(paper_data.expanduser(), benchmark or paper.TABLE, limit, scoring, target)
        (print_json if as_json else print_paper)(results)
        return
    if questions:
        cases = _scorable(questions, limit, scoring)
        async with open_target(target) as gateway:
            results = await scoring.run(gateway, target.bank, cases)
    else:
        results = await _needles(needles or 0, haystack, limit or _NEEDLES_ASKED, scoring, target)
    (print_json if as_json else print_report)(results)


def _scorable(questions: Path, limit: int | None, scoring: Scoring) -> list[Case]:
    cases = read_questions(questions)[:limit]
    if not any(case.relevant or case.references or (case.answers and not scoring.retrieval_only) for case in cases):
        keys = '"relevant"' if scoring.retrieval_only else '"relevant" or "answers"'
        raise InvalidArgument(f"no question in {questions} has {keys}, so there is nothing to score")
    return cases


async def _needles(tokens: int, hay: Path | None, asked: int, scoring: Scoring, target: Target) -> dict[str, Any]:
    texts = (document.text for document in loading.open_corpora([hay])[0]) if hay else [prose()]
    haystack = Haystack(tokens, texts)
    bank = f"needles-{tokens}-{haystack.digest}"
    head = api.PutDocumentsRequest(bank=bank, settings=target.local.bank.settings())
    async with open_target(target) as gateway:
        async with watching(gateway, bank):
            await gateway.put_documents(streamed(head, haystack.documents()))
        say(f"The needles are in the bank '{bank}', which stays for another run")
        results = await scoring.run(gateway, bank, haystack.cases(asked))
    return results | {"bank": bank, "found": results["contains"]}


async def _paper(
    folder: Path, names: Iterable[str], limit: int | None, scoring: Scoring, target: Target
) -> dict[str, Any]:
    files = {name: paper.files_of(name, folder) for name in names}
    cases = {name: _scorable(questions, limit, scoring) for name, (questions, _) in files.items()}
    routing = _defaulted(scoring.ask.routing, paper.ROUTING_SETTINGS)
    ask = _defaulted(scoring.ask, paper.ASK_SETTINGS)
    scoring = replace(scoring, ask=replace(ask, routing=routing))
    bank_options = _defaulted(target.local.bank, paper.BANK_SETTINGS)
    results: dict[str, dict[str, Any]] = {}
    async with open_target(target) as gateway:
        for name, (_, documents) in files.items():
            corpora = loading.open_corpora([documents])
            bank = replace(bank_options, given_bank=f"paper-{name}")
            loading.require_complete(corpora, await loading.put(gateway, corpora, bank))
            results[name] = await scoring.run(gateway, bank.bank, cases[name]) | {"paper": paper.TABLE.get(name)}
            say(f"{name}: contains {results[name]['contains']}, judge {results[name]['judge']}")
    columns = {key: [result[key] for result in results.values()] for key in ("judge", "paper", "contains", "f1")}
    return {"benchmarks": results} | {key: None if None in each else fmean(each) for key, each in columns.items()}


def _defaulted(options: Options, defaults: dict[str, Any]) -> Options:
    """The options, with the defaults in place of the flags that weren't given."""
    return replace(options, **{name: value for name, value in defaults.items() if getattr(options, name) is None})
