"""A warm search through gRPC against the pipeline baseline, and a first load against another checkout's."""

import argparse
import asyncio
import time
from functools import partial
from pathlib import Path

from benchmarks.ingestion import load
from benchmarks.serving import serving
from benchmarks.timing import SMOL, report, seconds, side_by_side
from msa_core.proto import api
from msa_server.client.connection import connect
from msa_server.evaluation.retrievers import Pipeline
from msa_server.files.corpus import Corpus
from msa_server.files.questions import read_questions
from msa_server.gateway.catalog.bank_settings import DEFAULT_ENCODERS

QUESTIONS = 10
HITS = 16
TURNS = 3


async def search(address: str, questions: list[str]) -> float:
    async with connect(address) as gateway:
        began = time.perf_counter()
        for question in questions:
            await gateway.search(api.SearchRequest(question=question, limit=HITS))
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("questions", type=Path, help="in English")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--checkout", type=Path, help="whose kernels must be built")
    arguments = parser.parse_args()
    documents = list(Corpus(arguments.corpus))
    questions = [case.question for case in read_questions(arguments.questions)[:QUESTIONS]]
    texts = [f"{document.title}\n{document.text}".strip() for document in documents]
    pipeline = Pipeline(DEFAULT_ENCODERS["encoder"], DEFAULT_ENCODERS["english_reranker"], texts)
    as_by_default = partial(serving, arguments.model, "--dtype=auto")

    with as_by_default() as server:
        loading = asyncio.run(load(server.address, documents))
        contenders = {
            "ours": lambda: asyncio.run(search(server.address, questions)),
            "pipeline": lambda: seconds(lambda: [pipeline.rank(question, HITS) for question in questions]),
        }
        times = {name: total / len(questions) for name, total in side_by_side(contenders, TURNS).items()}
    report(**times, search_ratio=times["ours"] / times["pipeline"])
    if arguments.checkout:
        with as_by_default(checkout=arguments.checkout) as other:
            theirs = asyncio.run(load(other.address, documents))
        report(this=loading, other=theirs, load_ratio=loading / theirs)


if __name__ == "__main__":
    main()
