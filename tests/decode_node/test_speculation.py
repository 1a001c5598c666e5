import asyncio
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from decode_node.speculation.draft_model import DraftModel
from decode_node.speculation.lookup import Lookup
from decode_node.speculation.speculator import StepCosts
from msa_core.errors import Mismatch
from msa_core.proto import api
from tests.support import tiny
from tests.support.cluster import ask, eventually, generate, start_cluster, stats
from tests.support.models import tiny_backbone


@given(prompt=st.lists(st.sampled_from([0, 1, 0xD800, 150_000]), min_size=1, max_size=30), data=st.data())
def test_a_draft_follows_a_longest_match(prompt, data):
    lookup, text = Lookup(prompt[:1]), list(prompt)
    for token in prompt[1:]:
        lookup.append(token)
    if data.draw(st.booleans()):
        keep = data.draw(st.integers(0, len(prompt) - 1))
        lookup.rewrite(keep, [1, 0])
        text[1 + keep :] = [1, 0]
    ends = {n: [e for e in range(n, len(text)) if text[e - n : e] == text[-n:]] for n in range(6, 0, -1)}
    assert lookup.draft(0) in ([text[end : end + 12] for end in next(filter(None, ends.values()), ())] or [[]])


def test_guessing_stops_when_it_fails_and_resumes_when_the_text_is_quoted():
    lookup = Lookup([*range(100, 140), 1, 2, 3])
    for token in range(200, 230):  # After 1 and 2, always something new.
        for each in (1, 2, token):
            lookup.append(each)
    lookup.append(1), lookup.append(2)
    lookup.append(999), lookup.append(1), lookup.append(2)
    fresh = Lookup([1, 2, 999, 1, 2])
    assert fresh.draft(0.15) and not lookup.draft(0.15)
    for token in range(100, 115):
        lookup.append(token)
    assert lookup.draft(0.15)[:6] == list(range(115, 121))


def test_a_guess_must_be_likelier_where_tokens_cost_more():
    def least_odds(fixed, each, sequences):
        costs = StepCosts()
        for tokens in [1, 9, 4, 12] * 30:
            costs.observe(tokens, fixed + each * tokens)
        return costs.least_odds(sequences)

    assert least_odds(9, 1, 1) == pytest.approx(0.1, abs=0.01)
    assert least_odds(9, 1, 9) == pytest.approx(0.5, abs=0.03)
    assert least_odds(0, 1, 1) > 0.7


@given(steps=st.lists(st.tuples(st.integers(1, 600), st.floats(1e-6, 100)), max_size=20), sequences=st.integers(0, 256))
def test_any_timings_give_odds(steps, sequences):
    costs = StepCosts()
    for tokens, seconds in steps:
        costs.observe(tokens, seconds)
    assert 0 < costs.least_odds(sequences) <= 1 + 1e-9


@pytest.mark.parametrize(
    "settings", [{}, {"weights": "int8", "kv_dtype": "int8", "block_size": 4}], ids=["full", "int8"]
)
async def test_speculation_saves_steps_and_changes_no_output(settings, tmp_path, monkeypatch):
    async def run(speculation):
        async with start_cluster(
            tmp_path, grpc=False, corpus=tiny.CORPUS, speculation=speculation, **settings
        ) as cluster:
            answers = await asyncio.gather(*(ask(cluster.api, case["question"]) for case in tiny.CASES[10:16]))
            completions = [
                await generate(cluster.api, text=tiny.CORPUS[3] * 3, sampling=sampling, stopping=stopping)
                for sampling in (api.Sampling(), api.Sampling(temperature=0.8, seed=3))
                for stopping in (api.Stopping(max_tokens=n, ignore_eos=True) for n in (2, 60))
            ]
            outputs = [(a.transcript, a.usage.completion_tokens) for a in answers], [c.token_ids for c in completions]
            request = api.GenerateRequest(text=tiny.CORPUS[3] * 3, stopping={"max_tokens": 60, "ignore_eos": True})
            deltas = [event.delta async for event in cluster.api.generate(request)]
            streamed = "".join(delta.text for delta in deltas), [id for delta in deltas for id in delta.token_ids]
            await eventually(lambda: cluster.blocks_in_use == 0)
            return (*outputs, streamed), (await stats(cluster.api)).decode

    monkeypatch.setattr(StepCosts, "least_odds", lambda *_: 0.01)
    (plain, without), (guessed, counts) = await run(False), await run(True)
    assert guessed == plain and not without.draft_tokens
    assert 20 < counts.accepted_tokens < counts.draft_tokens and counts.steps < without.steps


@pytest.fixture
def draft_model(tmp_path, monkeypatch):
    """The tiny model with noise in its weights and a short context, taken to be cheap. The prompt gives no guesses."""
    folder = tiny.variant(tmp_path / "draft", max_position_embeddings=48).folder
    weights, seed = load_file(folder / "model.safetensors"), torch.manual_seed(0)
    noisy = {name: w * (1 + 0.1 * torch.randn(w.shape, generator=seed)) for name, w in weights.items()}
    save_file(noisy, folder / "model.safetensors")
    monkeypatch.setattr(StepCosts, "least_odds", lambda *_: -0.95)
    monkeypatch.setattr(Lookup, "draft", lambda *_: [])
    return str(folder)


async def test_a_draft_model_saves_steps_and_changes_no_output(draft_model, tmp_path):
    async def run(**settings):
        async with start_cluster(tmp_path, grpc=False, corpus=tiny.CORPUS, **settings) as cluster:
            answers = await asyncio.gather(*(ask(cluster.api, case["question"]) for case in tiny.CASES[:12]))
            request = {"text": tiny.CORPUS[3], "stopping": {"max_tokens": 80, "ignore_eos": True}}
            samplings = ({}, {"temperature": 0.8, "seed": 3}, {"frequency_penalty": 0.5})
            completions = [await generate(cluster.api, sampling=sampling, **request) for sampling in samplings]
            return ([a.transcript for a in answers], [c.token_ids for c in completions]), (
                await stats(cluster.api)
            ).decode

    (plain, without), (guessed, counts) = await run(speculation=False), await run(draft_model=draft_model)
    assert guessed == plain and 100 < counts.accepted_tokens < counts.draft_tokens and counts.steps < without.steps


async def test_sampling_under_speculation_keeps_the_targets_distribution(draft_model, tmp_path):
    """Each token's rank, spread evenly over its own probability, is uniform only if it follows the target's logits."""
    request = {"text": "Once", "stopping": {"max_tokens": 40, "ignore_eos": True}}
    async with start_cluster(tmp_path, grpc=False, draft_model=draft_model) as cluster:
        completions = [
            await generate(cluster.api, sampling={"temperature": 1.5, "seed": seed}, decoding={"choices": 7}, **request)
            for seed in range(0, 49, 7)
        ]
        counts, prompt = (await stats(cluster.api)).decode, cluster.gateway.models.current.model.tokenizer.ids("Once")
    ids = torch.tensor([[*prompt, *choice.token_ids] for completion in completions for choice in completion.choices])
    with torch.no_grad():
        odds = (tiny_backbone()(ids).logits[:, len(prompt) - 1 : -1] / 1.5).softmax(-1).flatten(0, 1)
    own = odds.gather(1, ids[:, len(prompt) :].reshape(-1, 1))
    places = (odds * (odds > own)).sum(1) + own[:, 0] * torch.rand(len(own), generator=torch.manual_seed(0))
    distance = (places.sort().values - torch.linspace(0, 1, len(places))).abs().max()
    assert distance < 1.63 / len(places) ** 0.5  # Kolmogorov and Smirnov's test, at 1%.
    assert counts.accepted_tokens > 200 and counts.draft_tokens - counts.accepted_tokens > 200


async def test_a_draft_model_as_costly_as_its_target_is_never_run_and_a_foreign_one_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(DraftModel, "_guess", None)
    async with start_cluster(tmp_path, grpc=False, draft_model=str(tiny.MODEL)) as cluster:
        assert (await generate(cluster.api, text="Once", stopping={"max_tokens": 9, "ignore_eos": True})).token_ids
    path = tiny.variant(tmp_path / "foreign").folder / "tokenizer.json"
    path.write_text(path.read_text().replace('"!": 0', '"!": 1'))
    with pytest.raises(Mismatch, match="another tokenizer"):
        async with start_cluster(tmp_path, draft_model=str(path.parent)):
            pass


async def test_tokens_that_travel_together_give_the_same_answers_in_fewer_messages(loaded, tmp_path):
    request = api.GenerateRequest(text="Once", stopping=api.Stopping(max_tokens=20, ignore_eos=True))
    settings = {"gateway": {"stream_tokens": 8}, "speculation": False}
    async with start_cluster(tmp_path, corpus=tiny.CORPUS, **settings) as cluster:
        *events, last = [event async for event in cluster.api.generate(request)]
        sizes = [len(event.delta.token_ids) for event in events]
        assert all(size >= 8 for size in sizes[1:-1]) and sum(sizes) == 20
        assert [event.usage.completion_tokens for event in events] == list(itertools.accumulate(sizes))
        assert "".join(event.delta.text for event in events) == last.completion.text
        assert last.completion.token_ids == [e async for e in loaded.api.generate(request)][-1].completion.token_ids
        for case in tiny.CASES[8:14]:  # Their markers fall in the middle of a message.
            *events, last = [event async for event in cluster.api.ask(api.AskRequest(question=case["question"]))]
            assert last.answer.transcript == case["transcript"] and last.answer.text == "".join(e.text for e in events)


async def test_a_request_can_bring_its_own_guesses_or_refuse_all(smol, tmp_path):
    async def run(**decoding):
        before = (await stats(cluster.api)).decode
        text = "Here is a poem about the sea.\n"
        completion = await generate(cluster.api, text=text, stopping={"max_tokens": 30}, decoding=decoding)
        after = (await stats(cluster.api)).decode
        return completion.text, after.accepted_tokens - before.accepted_tokens, after.draft_tokens - before.draft_tokens

    async with start_cluster(tmp_path, smol, grpc=False, dtype="float32", kv_tokens=512) as cluster:
        text, found, _ = await run()
        assert await run(no_speculation=True, prediction=text) == (text, 0, 0)
        predicted, accepted, _ = await run(prediction=text)
        assert predicted == text and accepted >= found + 12
        assert (await run(prediction="Something else entirely. " * 9000))[0] == text
