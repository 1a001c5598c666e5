"""The flags that say what `msa eval` scores, and against what."""

import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from msa_core.checkpoint.encoder_files import NONE
from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_server import limits
from msa_server.cli.options.asking import AskOptions
from msa_server.cli.options.flags import flag
from msa_server.cli.options.shared import integers
from msa_server.evaluation import retrievers
from msa_server.evaluation.retrievers import Retriever
from msa_server.files.questions import Case, read_questions
from msa_server.gateway.catalog.bank_settings import DEFAULT_ENCODERS
from msa_server.gateway.text.languages import is_english_question, may_be_english
from msa_server.progress import Bars
from msa_server.services import Api

if TYPE_CHECKING:
    from msa_server.evaluation.judge import Judge


class Baseline(StrEnum):
    none = "none"
    bm25 = "bm25"
    dense = "dense"
    pipeline = "pipeline"
    all = "all"


@dataclass(frozen=True)
class Scoring:
    ask: AskOptions
    retrieval_only: Annotated[bool, flag("Score the search, and generate nothing.", "--retrieval-only")] = False
    baseline: Annotated[
        list[Baseline] | None,
        flag("Also try no documents, BM25, a dense model, or both with a reranker. May be repeated."),
    ] = None
    baseline_passages: Annotated[str, flag("The numbers of passages that baselines try.")] = "1,2,3,5"
    dense_model: Annotated[str, flag("The dense baseline's model.")] = retrievers.DENSE_MODEL
    pipeline_reranker: Annotated[str, flag("The pipeline baseline's reranker. Default: the bank's.")] = ""
    declining: Annotated[
        bool, flag("Also ask each question without its documents, in a copy of the bank.", "--declining")
    ] = False
    other_questions: Annotated[
        Path | None, flag("With --declining: questions on other subjects, which should be declined.", metavar="FILE")
    ] = None
    judge_url: Annotated[str, flag("An OpenAI-style API that marks answers from 0 to 5.", metavar="URL")] = ""
    judge_model: Annotated[str, flag("The judge's model.")] = ""
    judge_key: Annotated[str, flag("The judge's API key. Prefer MSA_JUDGE_KEY.")] = ""

    def __post_init__(self) -> None:
        if self.wants(Baseline.bm25) or self.wants(Baseline.pipeline):
            retrievers.require_bm25()
        if self.baseline and (self.ask.routing.filter or self.ask.select is not None):
            raise InvalidArgument("baselines rank the whole bank, so they can't go with --filter or --select")
        if not self.counts or not min(self.counts):
            raise InvalidArgument("--baseline-passages takes numbers from 1 up, such as 1,2,3")
        if bool(self.judge_url) != bool(self.judge_model):
            raise InvalidArgument("a judge needs both --judge-url and --judge-model")
        if self.other_questions and not self.declining:
            raise InvalidArgument("--other-questions goes with --declining")
        if self.declining and self.retrieval_only:
            raise InvalidArgument("--declining needs answers, so it can't go with --retrieval-only")
        if self.judge_url and self.retrieval_only:
            raise InvalidArgument("with --retrieval-only there are no answers for a judge to mark")

    @property
    def counts(self) -> list[int]:
        return sorted(set(integers(self.baseline_passages, "--baseline-passages", limits.TOP_K)))

    def wants(self, baseline: Baseline) -> bool:
        return bool({baseline, Baseline.all}.intersection(self.baseline or ()))

    async def run(self, gateway: Api, bank: str, cases: list[Case]) -> dict[str, Any]:
        from msa_server.evaluation.declining import declining  # These are slow to import.
        from msa_server.evaluation.report import report
        from msa_server.evaluation.trial import Trial

        others = read_questions(self.other_questions) if self.other_questions else []
        banks = (await gateway.list_banks(api.ListBanksRequest())).banks
        settings = next((each.settings for each in banks if each.name == bank), api.BankSettings())
        rankers: dict[Baseline, Callable[[Sequence[str]], Retriever]] = {
            # A model that won't load should say so early.
            Baseline.dense: partial(retrievers.Dense, self.dense_model),
            Baseline.pipeline: partial(self._pipeline, settings, cases),
            Baseline.bm25: retrievers.Bm25,
        }
        request = self.ask.request("", bank)
        answering = not self.retrieval_only
        routing = self.ask.routing
        highlights = settings.reranker not in ("", NONE) and False not in (routing.rerank, self.ask.highlight)
        async with self.judge() as judge:
            with contextlib.closing(Bars()) as bars:
                trial = Trial(gateway, cases, request, answering, highlights, self.ask.concurrency, judge, bars)
                trial = await trial.with_ids()
                wanted = [name for name in rankers if self.wants(name)]
                baselines = {name.value: await trial.baseline(name, rankers[name], self.counts) for name in wanted}
                if self.wants(Baseline.none) and answering:
                    baselines["none"] = await trial.without_documents()
                ours = await trial.ours()
                results = {"questions": len(cases)} | report(ours, dict(sorted(baselines.items())))
                return results | {"declining": await declining(trial, ours, others) if self.declining else None}

    def _pipeline(self, settings: api.BankSettings, cases: list[Case], texts: Sequence[str]) -> Retriever:
        """With the bank's own models, or the defaults where it has none."""
        own = {setting: getattr(settings, setting) for setting in DEFAULT_ENCODERS}
        names = DEFAULT_ENCODERS if own["reranker"] in ("", NONE) else own
        is_english = is_english_question(" ".join(case.question for case in cases)) and may_be_english(texts[0])
        reranker = names["english_reranker"] if is_english and names["english_reranker"] != NONE else names["reranker"]
        encoder = DEFAULT_ENCODERS["encoder"] if own["encoder"] in ("", NONE) else own["encoder"]
        return retrievers.Pipeline(encoder, self.pipeline_reranker or reranker, texts)

    @contextlib.asynccontextmanager
    async def judge(self) -> AsyncIterator["Judge | None"]:
        if not self.judge_url:
            yield None
            return
        from msa_server.bench.openai_backend import http_session
        from msa_server.evaluation.judge import Judge

        async with http_session(self.judge_key.strip(), None) as session:
            yield Judge(session, self.judge_url, self.judge_model)
