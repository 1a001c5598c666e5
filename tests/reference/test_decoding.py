"""Scores, penalties and beams, against transformers."""

import asyncio

import pytest
import torch
from torch.testing import assert_close

from msa_core.checkpoint import Checkpoint
from msa_core.proto import api
from tests.support import oracle, tiny
from tests.support.cluster import ask, generate, start_cluster
from tests.support.models import random_model

EOS = 597
PROMPT = [17, 300, 42, 42, 9, 511, 88, 3, 250, 17, 64]


@pytest.fixture(scope="module")
async def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random")
    model = random_model(folder / "model", "qwen3", {"head_dim": 32, "eos_token_id": EOS})
    async with start_cluster(folder, Checkpoint.open(str(folder / "model")), kv_tokens=4096, block_size=4) as cluster:
        yield cluster, model


def theirs(model, **settings):
    options = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 595, "eos_token_id": EOS} | settings
    return model.generate(torch.tensor([PROMPT]), return_dict_in_generate=True, output_scores=True, **options)


def new_tokens(sequence, ends=(EOS,)):
    tokens = sequence[len(PROMPT) :].tolist()
    return tokens[: min((tokens.index(end) for end in ends if end in tokens), default=None)]


def assert_scored(tokens, logits, alternatives):
    logprobs = logits.log_softmax(-1)
    assert_close(
        torch.tensor([t.logprob for t in tokens]),
        logprobs[range(len(tokens)), [t.id for t in tokens]],
        **tiny.TOLERANCE,
    )
    values, ids = logprobs.topk(alternatives)
    assert [[other.id for other in token.top] for token in tokens] == ids.tolist()
    assert_close(torch.tensor([[other.logprob for other in token.top] for token in tokens]), values, **tiny.TOLERANCE)


@pytest.mark.parametrize("length", [2, 16, 300])
async def test_logprobs_loss_logits_and_hidden_states_match_though_the_prompt_is_cached(served, length):
    (cluster, model), prompt = served, torch.randint(590, (length,), generator=torch.manual_seed(length)).tolist()
    request = {"token_ids": {"ids": prompt}, "stopping": {"max_tokens": 9, "ignore_eos": True}}
    request["sampling"] = {"temperature": 1.5, "seed": 1, "repetition_penalty": 1.4}
    plain = await generate(cluster.api, **request)
    asked = {"logprobs": 3, "prompt_logprobs": 2, "logits": True, "hidden_states": True}
    completion = await generate(cluster.api, decoding=asked, **request)
    [choice] = completion.choices
    assert [token.id for token in choice.tokens] == list(plain.token_ids) and len(choice.tokens) == 9
    with torch.no_grad():
        whole = model(torch.tensor([prompt + list(choice.token_ids)]), output_hidden_states=True)
        loss = model(torch.tensor([prompt]), labels=torch.tensor([prompt])).loss
    logits, states = whole.logits[0, length - 1 : -1], whole.hidden_states[-1][0, length - 1 : -1]
    assert_close(torch.tensor([list(token.logits) for token in choice.tokens]), logits, **tiny.TOLERANCE)
    assert_close(torch.tensor([list(token.hidden_state) for token in choice.tokens]), states, **tiny.TOLERANCE)
    assert_scored(choice.tokens, logits, 3)
    assert choice.cumulative_logprob == pytest.approx(
        logits.log_softmax(-1)[range(9), plain.token_ids[:]].sum().item(), abs=2e-3
    )
    assert [token.id for token in completion.prompt.tokens] == prompt and not completion.prompt.tokens[0].HasField(
        "logprob"
    )
    assert_scored(completion.prompt.tokens[1:], whole.logits[0, : length - 1], 2)
    assert completion.prompt.loss == pytest.approx(loss.item(), abs=1e-3)


async def test_a_prompt_can_be_scored_alone_and_with_memory(loaded):
    golden, scored = tiny.CASES[0]["rounds"][0], {"decoding": {"prompt_logprobs": 1}}
    selections = {int(layer): routing["doc_ids"] for layer, routing in golden["routing"].items()}
    answer = await ask(loaded.api, tiny.CASES[0]["question"], max_rounds=1, **scored)
    assert_scored(
        answer.prompt.tokens[1:], oracle.logits(golden["input_ids"], golden["first_position"], selections)[:-1], 1
    )
    alone = await generate(loaded.api, token_ids={"ids": [5]}, stopping={"max_tokens": 0}, **scored)
    assert (len(alone.prompt.tokens), alone.prompt.HasField("loss"), alone.token_ids) == (1, False, [])


async def test_penalties_bias_and_minimum_length_match_in_one_batch(served):
    def counted(presence, frequency):
        def process(ids, scores):
            counts = torch.bincount(ids[0, len(PROMPT) :], minlength=scores.shape[1])
            return scores - presence * (counts > 0) - frequency * counts

        return {"logits_processor": [process], "sequence_bias": [[[7], 4.0], [[8], 3.5]]}

    (cluster, model), biased = served, {"logit_bias": {7: 4, 8: 3.5}}
    cases = [
        ({}, 0, {}),
        (biased, 0, counted(0, 0)),
        ({"repetition_penalty": 0.3}, 0, {"repetition_penalty": 0.3}),
        ({"repetition_penalty": 1.5, **biased}, 0, {"repetition_penalty": 1.5, **counted(0, 0)}),
        ({"presence_penalty": -2, **biased}, 0, counted(-2, 0)),
        ({"frequency_penalty": 0.75, "presence_penalty": -0.5, **biased}, 0, counted(-0.5, 0.75)),
        ({"logit_bias": {EOS: 50}}, 0, {"sequence_bias": [[[EOS], 50.0]]}),
        ({"logit_bias": {EOS: 50}}, 5, {"sequence_bias": [[[EOS], 50.0]], "min_new_tokens": 5}),
    ]
    ours = await asyncio.gather(
        *(
            generate(
                cluster.api, token_ids={"ids": PROMPT}, sampling=sampling, stopping={"max_tokens": 12, "min_tokens": n}
            )
            for sampling, n, _ in cases
        )
    )
    expected = [new_tokens(theirs(model, **settings).sequences[0]) for *_, settings in cases]
    assert [list(completion.token_ids) for completion in ours] == expected
    assert len(set(map(tuple, expected))) == len(cases)


@pytest.mark.parametrize(
    ("beams", "length_penalty", "eos_bias", "repetition"),
    [(2, 1.0, 0, 1), (4, 1.0, 3.0, 1), (4, 0.0, 2.5, 1.3), (3, 2.0, 3.5, 1), (5, -0.5, 2.0, 1)],
)
async def test_beams_and_their_scores_match(served, beams, length_penalty, eos_bias, repetition):
    cluster, model = served
    completion = await generate(
        cluster.api,
        token_ids={"ids": PROMPT},
        sampling={"logit_bias": {EOS: eos_bias}, "repetition_penalty": repetition},
        stopping={"max_tokens": 12},
        decoding={"beams": beams, "choices": beams, "length_penalty": length_penalty, "logprobs": 1},
    )
    settings = {"sequence_bias": [[[EOS], float(eos_bias)]], "repetition_penalty": float(repetition)}
    expected = theirs(model, num_beams=beams, num_return_sequences=beams, length_penalty=length_penalty, **settings)
    assert [list(choice.token_ids) for choice in completion.choices] == list(map(new_tokens, expected.sequences))
    assert [choice.score for choice in completion.choices] == pytest.approx(
        expected.sequences_scores.tolist(), abs=2e-3
    )
    stopped = [choice.finish_reason == api.FINISH_REASON_STOP for choice in completion.choices]
    assert stopped == [EOS in sequence for sequence in expected.sequences] and any(stopped) == bool(eos_bias)
    for choice in filter(lambda choice: choice.tokens, completion.choices):
        with torch.no_grad():
            logits = model(torch.tensor([PROMPT + list(choice.token_ids)])).logits[0, len(PROMPT) - 1 : -1]
        assert_scored(choice.tokens, logits, 1)
