"""Fits the chance that a bank holds an answer, and prints the weights for `gateway/ranking/relevance.py`.

The data folder must hold a bank for each set of questions. Each question is searched in its own bank, there again
without its documents, and in a bank of other subjects.
"""

import argparse
import asyncio
import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.nn import functional

from msa_core.checkpoint import Checkpoint
from msa_core.settings import NodeSettings
from msa_server.files.questions import read_questions
from msa_server.gateway.answering import retrieval
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.view import Scope
from msa_server.gateway.app import Gateway
from msa_server.gateway.catalog import reading
from msa_server.gateway.ranking.relevance import Signs
from msa_server.gateway.settings import GatewaySettings
from msa_server.launcher.defaults import stored_model
from msa_server.launcher.layout import Layout, catalog_file
from msa_server.launcher.local import local_cluster

# To decline a question that has an answer counts so many times as much as to answer one that has none.
_WEIGHTS = {"answerable": 3.0, "taken out": 0.5, "other subject": 0.5}


class Example(NamedTuple):
    questions: str
    kind: str
    english: bool
    signs: Signs


async def _signs(gateway: Gateway, bank: str, question: str, without: list[str]) -> tuple[bool, Signs]:
    strategy = await gateway.models.current.strategies.open(Scope(bank))
    view = strategy.view
    hidden = await gateway.catalog.read(reading.passages_of, view.bank, without)
    allowed = (1 << view.bank.next_number) - 1 - sum(1 << passage.number for passage in hidden)
    strategy.view = replace(view, allowed=allowed.to_bytes(view.bank.next_number // 8 + 1, "little"))
    with mock.patch.object(retrieval, "relevance", wraps=retrieval.relevance) as judged:
        await strategy.search(Question(question, max_rounds=1), 1)
    signs, english = judged.call_args.args
    return english, signs


async def examples_of(data: Path, sets: list[list[str]], limit: int) -> list[Example]:
    catalog = catalog_file(data)
    checkpoint = Checkpoint.open(stored_model(catalog))
    examples = []
    async with local_cluster(checkpoint, data, GatewaySettings(catalog), NodeSettings(), Layout()) as gateway:
        for path, bank, other in sets:
            cases = read_questions(Path(path))
            for case in cases[:: max(1, len(cases) // limit)][:limit]:
                searches = {"answerable": (bank, []), "other subject": (other, [])}
                if len(case.relevant) == 1:
                    searches["taken out"] = (bank, case.relevant)
                for kind, (name, without) in searches.items():
                    examples.append(
                        Example(
                            f"{Path(path).name} in {bank}", kind, *await _signs(gateway, name, case.question, without)
                        )
                    )
    return examples


def fit(examples: list[Example]) -> list[float]:
    """The bias, and then a weight for each sign."""
    signs = torch.tensor([(1.0, *example.signs) for example in examples], dtype=torch.float64)
    labels = torch.tensor([example.kind == "answerable" for example in examples], dtype=torch.float64)
    costs = torch.tensor([_WEIGHTS[example.kind] for example in examples], dtype=torch.float64)
    weights = torch.zeros(signs.shape[1], dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=500, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        value = functional.binary_cross_entropy_with_logits(signs @ weights, labels, costs)
        value.backward()
        return value

    optimizer.step(loss)
    return [round(weight, 2) for weight in weights.tolist()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--set", nargs=3, action="append", required=True, metavar=("QUESTIONS", "BANK", "OTHER"))
    parser.add_argument("--limit", type=int, default=60, help="questions of each set")
    parser.add_argument("--save", type=Path, help="a file for the examples")
    arguments = parser.parse_args()
    examples = asyncio.run(examples_of(arguments.data, arguments.set, arguments.limit))
    if arguments.save:
        arguments.save.write_text(json.dumps(examples))
    for name, english in (("english", True), ("general", False)):
        if own := [example for example in examples if example.english == english]:
            print(name, fit(own))


if __name__ == "__main__":
    main()
