"""Fitting, measuring and training a router, and its file."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from msa_core.checkpoint import router_file
from msa_core.checkpoint.router_file import RouterHeader, stamped
from msa_core.errors import Corrupt, Mismatch
from msa_core.models.loader import load_model
from msa_core.proto import node
from msa_core.settings import NodeSettings
from prefill_node.adapting import whitening
from prefill_node.adapting.exam import Exam
from prefill_node.adapting.sample import Sample
from prefill_node.adapting.training import train
from prefill_node.encoding.encoder import encode, go_on, layer_inputs
from prefill_node.routing.router import AdaptedRouter
from tests.support import tiny

PASSAGES = [document["token_ids"] for document in tiny.golden("memory")["documents"]]
FILE = stamped(AdaptedRouter({1: torch.ones(tiny.checkpoint().hidden_size, 1, 2)}).to_bytes(), "abc", 7)


@pytest.fixture(scope="module")
def model():
    return load_model(tiny.checkpoint(), NodeSettings(device="cpu"))


@pytest.fixture(scope="module")
def sample(model):
    sample = Sample(model, [0, 1], go_on)
    with torch.inference_mode():
        sample.read_passages(PASSAGES[:15], True)
        sample.read_passages(PASSAGES[15:], True)
        sample.read_questions([[1, 2, *passage[4:10]] for passage in PASSAGES], prefix=2)
    return sample


def exam_of(sample, *needs):
    needs = needs or [[[index]] for index in range(len(PASSAGES))]
    examples = [node.Example(relevant=[node.Indices(indices=group) for group in groups]) for groups in needs]
    return Exam(sample, dict(enumerate(examples)), len(PASSAGES))


def test_a_fitted_router_centres_and_whitens_and_survives_saving(model, sample, monkeypatch):
    monkeypatch.setattr(whitening, "_CHUNK_WEIGHT", 0)
    monkeypatch.setattr(whitening, "_SHRINKAGE", 0.01)
    data = AdaptedRouter({1: whitening.fit(sample, 1, len(PASSAGES), [], 2, 8)}).to_bytes()
    router = AdaptedRouter.from_bytes(stamped(data, "abc", 7), model.decoder)

    states = torch.cat([p.unit[1:] for passage in PASSAGES for p in layer_inputs(model, [passage], [1])])
    keys = router.keys(1, states)
    assert keys.shape[1:] == (2, 8)
    assert keys.mean(0).abs().max() < 1e-3
    # One direction is projected out, and shrinkage holds the others just under one.
    smallest, *others = torch.linalg.eigvalsh(keys.flatten(1).T.cov()).tolist()
    assert smallest < 1e-4 and all(0.95 < variance < 1.01 for variance in others)


def test_what_all_questions_share_counts_for_less_once_they_are_in_the_fit(sample):
    def shared(questions):
        matrix = whitening.fit(sample, 1, len(PASSAGES), questions, 1, 32)[:, 0]
        return torch.nn.functional.normalize(sample.questions(1) @ matrix, dim=-1).mean(0).norm()

    assert shared(list(range(len(PASSAGES)))) < shared([])


def test_an_exam_scores_passages_as_the_shards_would(model, sample):
    matrix, exam = whitening.fit(sample, 1, len(PASSAGES), [], 2, 8), exam_of(sample)
    queries, keys = exam.states(1, matrix)
    stored = [encoded.keys[0] for encoded in encode(model, AdaptedRouter({1: matrix}), PASSAGES, cosine=True)]
    query = torch.nn.functional.normalize(queries[3], dim=-1)
    expected = torch.stack([(own * query).sum(-1).mean(-1).max() for own in stored])
    torch.testing.assert_close(exam.scores(queries, keys)[3], expected, **tiny.TOLERANCE)


def test_the_loss_sets_each_positive_against_the_negatives_alone_and_a_tie_is_no_hit(sample):
    exam, scores = exam_of(sample, [[0], [1, 2]]), torch.zeros(2, len(PASSAGES))
    scores[:, :4] = torch.tensor([0.3, 0.0, 0.1, 0.1])
    negatives = (scores[0, 3:] / 0.05).exp().sum()
    expected = [-torch.log(p.exp() / (p.exp() + negatives)) for p in torch.tensor([0.3, 0.1]) / 0.05]
    torch.testing.assert_close(exam.loss(scores, torch.arange(2)), sum(expected) / 2)
    assert exam.ranks(scores).tolist() == [1, 3]


def test_layers_are_chosen_for_what_they_add(sample):
    exam, right = exam_of(sample), torch.eye(len(PASSAGES))
    first, second = right.clone(), right.clone()
    first[25:], second[:25] = 0, 0
    assert exam.choose({0: -right, 1: second, 2: first, 3: first}, 4) == [1, 2]
    assert exam.choose({1: second, 2: first}, 1) == [2]


def test_training_finds_what_a_poor_router_missed(sample):
    with torch.inference_mode():
        exam, poor = exam_of(sample), torch.eye(len(sample.sums[0]))[:, None]
        before, after = (exam.trial("", {0: matrix}).mrr for matrix in (poor, train(exam, 0, poor, 30, go_on)))
    assert after > before + 0.1


def test_a_routers_header_is_read_and_a_later_format_is_refused(model, monkeypatch):
    assert RouterHeader.read(FILE) == RouterHeader((1,), (model.checkpoint.hidden_size, 1, 2), "abc", 7)
    with pytest.raises(Corrupt, match="finite"):
        AdaptedRouter.from_bytes(FILE[:-4] + b"\xff" * 4, model.decoder)
    monkeypatch.setattr(router_file, "FORMAT_VERSION", 0)
    with pytest.raises(Mismatch, match="format 1"):
        AdaptedRouter.from_bytes(FILE, model.decoder)


JSON = st.recursive(st.none() | st.integers() | st.floats() | st.text(max_size=2), lambda each: st.lists(each))


@given(st.sampled_from(["shape", "dtype", "data_offsets", "bank_chunks", "msa_router_format"]), JSON, st.integers(0, 9))
def test_a_damaged_router_is_refused_by_name(model, key, value, cut):
    end = 8 + int.from_bytes(FILE[:8], "little")
    entries = json.loads(FILE[8:end])
    entries["layer.1" if key in entries["layer.1"] else "__metadata__"][key] = value
    header = json.dumps(entries).encode()
    with pytest.raises((Corrupt, Mismatch)):
        AdaptedRouter.from_bytes(len(header).to_bytes(8, "little") + header + FILE[end : -cut - 1], model.decoder)
