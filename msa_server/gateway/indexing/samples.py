"""Chooses the passages and the questions that a router is fitted, trained and measured on."""

import random
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from msa_core.proto import api, node
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.indexing.made_up import Span, questions_of, spans_of
from msa_server.gateway.text.templates import Passage, Templates
from msa_server.prose import prose

FIT_TOKENS = 48_000
TUNE_TOKENS = 128_000
# Below this a sample says too little about which words are common, and general prose is added.
_SMALL_TOKENS = 12_000
_PASSAGE_TOKENS = 2048
_QUESTION_TOKENS = 256
# Made-up questions: for a first fit, for training, and to measure on.
_FIT_QUESTIONS, _LESSONS, _TESTS = 192, 2000, 600
# One in so many is held out.
_HOLD_OUT = 4


def fit_request(bank: Bank, sample: Sequence[Passage], templates: Templates) -> node.FitRouterRequest:
    request, texts = _with_passages(bank, sample, templates)
    request.examples.extend(_made_up(spans_of(texts), _FIT_QUESTIONS, templates))
    return request


def tune_request(
    bank: Bank,
    sample: Sequence[Passage],
    labelled: Sequence[api.LabelledQuestion],
    documents: Mapping[str, Sequence[Passage]],
    templates: Templates,
) -> node.TuneRouterRequest:
    """`documents` has the passages that the labelled questions need. Those questions, if any, are the measure."""
    passages = list({passage.number: passage for passage in chain(*documents.values(), sample)}.values())
    # A router that learns part of a bank must be measured on another part, or it would pass by rote.
    unseen = 0 if labelled or len(passages) >= bank.passages else len(passages) // _HOLD_OUT
    random.Random(0).shuffle(passages)
    taught, held = passages[: len(passages) - unseen], passages[len(passages) - unseen :]
    request, texts = _with_passages(bank, taught, templates)
    request.passages.extend(_framed(passage.number, passage.titled, templates) for passage in held)

    lessons = spans_of(texts[: len(taught)])
    if labelled:
        places = {passage.number: index for index, passage in enumerate(taught)}
        for index, question in enumerate(random.Random(0).sample(labelled, len(labelled))):
            needs = [[places[passage.number] for passage in documents[id]] for id in dict.fromkeys(question.relevant)]
            request.examples.append(_example(question.question, needs, templates, index % _HOLD_OUT == 0, True))
        tests = []
    elif held:
        tests = [Span(len(texts) + index, words) for index, words in spans_of([passage.titled for passage in held])]
    else:
        tests, lessons = lessons[: len(lessons) // _HOLD_OUT], lessons[len(lessons) // _HOLD_OUT :]
    request.examples.extend(_made_up(lessons, _LESSONS, templates) + _made_up(tests, _TESTS, templates, True))
    return node.TuneRouterRequest(sample=request, bank=bank.to_proto(), held_out_passages=unseen)


def tokens_of(request: node.FitRouterRequest) -> int:
    questions = sum(len(request.prefix_ids) + len(example.token_ids) for example in request.examples)
    return sum(len(passage.ids) for passage in request.passages) + questions


def _with_passages(
    bank: Bank, sample: Sequence[Passage], templates: Templates
) -> tuple[node.FitRouterRequest, list[str]]:
    """With each passage's text."""
    texts = [passage.titled for passage in sample]
    passages = [_framed(passage.number, passage.titled, templates) for passage in sample]
    if sum(len(passage.ids) for passage in passages) < _SMALL_TOKENS:
        texts += (general := prose().strip().split("\n\n"))
        passages += [_framed(number, text, templates) for number, text in enumerate(general)]
    request = node.FitRouterRequest(
        passages=passages,
        prefix_ids=templates.memory_prefix,
        layers=bank.settings.router_layers,
        heads=bank.settings.router_heads,
        head_dim=bank.settings.router_head_dim,
    )
    return request, texts


def _framed(number: int, text: str, templates: Templates) -> api.TokenIds:
    return api.TokenIds(ids=templates.passage(number, text)[:_PASSAGE_TOKENS])


def _made_up(spans: Sequence[Span], count: int, templates: Templates, held_out: bool = False) -> list[node.Example]:
    questions = questions_of(spans, count, 2 if held_out else 8)
    return [_example(text, [[passage]], templates, held_out) for text, passage in questions]


def _example(
    text: str, needs: Iterable[Iterable[int]], templates: Templates, held_out: bool, labelled: bool = False
) -> node.Example:
    relevant = [node.Indices(indices=passages) for passages in needs]
    token_ids = templates.tokenizer.ids(text)[:_QUESTION_TOKENS]
    return node.Example(token_ids=token_ids, relevant=relevant, held_out=held_out, labelled=labelled)
