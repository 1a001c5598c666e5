"""Samples, beams, constraints and thinking, as callers see them."""

import asyncio
import contextlib
import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from decode_node.constraints.grammar import Grammar
from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_core.sampling.sampler import Sampled
from msa_server import AsyncClient, Reasoning, Text
from tests.support import tiny
from tests.support.cluster import ask, break_streams, eventually, generate, record_batches, start_cluster, stats
from tests.support.command import msa, msa_json

CASE = tiny.CASES[0]
QUESTION = CASE["question"]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 9}, "sure": {"type": "boolean"}},
    "required": ["name", "sure"],
    "additionalProperties": False,
}
HOT = {"temperature": 4, "seed": 11}
MODES = {
    "samples": {"decoding": {"choices": 3, "logprobs": 1}, "sampling": HOT},
    "beams": {"decoding": {"beams": 3, "choices": 2}},
    "penalties": {"sampling": HOT | {"presence_penalty": 2, "frequency_penalty": 1, "repetition_penalty": 1.5}},
    "schema": {"decoding": {"json_schema": json.dumps(SCHEMA)}, "sampling": HOT},
    "constrained beams": {"decoding": {"regex": "[A-Z][a-z]{2,4}", "beams": 2, "choices": 2}},
}


@pytest.fixture(scope="module")
async def adapted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    async with start_cluster(
        folder, tiny.ordinary(folder / "model"), corpus=tiny.CORPUS, gateway={"encoders": tiny.NO_ENCODERS}
    ) as cluster:
        yield cluster


def texts(result):
    return [(choice.reasoning, choice.text, choice.finish_reason) for choice in result.choices]


async def test_samples_share_one_prefill_and_its_blocks_and_each_is_that_of_its_seed(loaded, monkeypatch):
    request = {"token_ids": {"ids": list(range(100, 260))}, "stopping": {"max_tokens": 12, "ignore_eos": True}}
    alone = [await generate(loaded.api, sampling={"temperature": 4, "seed": 11 + i}, **request) for i in range(5)]
    batches = record_batches(monkeypatch)
    await loaded.api.reset_cache(api.ResetCacheRequest())
    streamed, most = [""] * 5, 0
    async for event in loaded.api.generate(api.GenerateRequest(sampling=HOT, decoding={"choices": 5}, **request)):
        streamed[event.delta.choice] += event.delta.text
        most = max(most, loaded.blocks_in_use)
    completion, prefills = event.completion, [runs for role, _, runs in batches if role == "prefill"]
    assert [choice.token_ids for choice in completion.choices] == [each.token_ids for each in alone]
    assert streamed == [each.text for each in alone] and len(set(streamed)) == 5 and completion.text == streamed[0]
    assert (len(prefills), completion.usage.prompt_tokens, completion.usage.completion_tokens) == (1, 160, 60)
    assert 0 < most <= 10 + 1 + 5 * 2 and loaded.blocks_in_use == 0


@pytest.mark.parametrize("case", [CASE, tiny.CASES[12]], ids=["one hop", "two hops"])
async def test_a_native_answer_branches_after_its_retrieval(loaded, case):
    plain = await ask(loaded.api, case["question"])
    twice = await ask(loaded.api, case["question"], decoding={"choices": 2}, sampling={"repetition_penalty": 1.001})
    assert twice.transcript == case["transcript"] and [c.text for c in twice.choices] == [case["answer"]] * 2
    assert twice.citations == plain.citations and twice.usage.prompt_tokens == plain.usage.prompt_tokens
    assert twice.usage.completion_tokens == plain.usage.completion_tokens + len(twice.choices[1].token_ids)
    beams = await ask(loaded.api, case["question"], decoding={"beams": 3, "choices": 3}, stopping={"max_tokens": 80})
    assert beams.text == case["answer"] and len({choice.text for choice in beams.choices}) == 3 and not plain.choices


async def test_every_mode_is_unchanged_by_batching_preemption_and_moves(loaded, tmp_path, monkeypatch):
    def calls(cluster):
        for mode in MODES.values():
            yield ask(cluster.api, QUESTION, stopping={"max_tokens": 60}, **mode | {"sampling": cool(mode)})
            yield generate(cluster.api, text=QUESTION, memory={}, stopping={"max_tokens": 30}, **mode)
        thinking = {"thinking_budget": 9, "choices": 2}
        yield generate(cluster.api, text=QUESTION, stopping={"max_tokens": 16}, sampling=HOT, decoding=thinking)

    def cool(mode):  # Or it would never get to its answer.
        return mode["sampling"] | {"temperature": 0.7} if "sampling" in mode else {}

    expected = [texts(await call) for call in calls(loaded)]
    assert all(expected)
    for swap_tokens, forced in ((0, "recomputes"), (10_000, "swaps")):
        small = {"kv_tokens": 260, "block_size": 4, "swap_tokens": swap_tokens, "gateway": {"attempts": 9}}
        async with start_cluster(tmp_path, corpus=tiny.CORPUS, decode=2, grpc=False, **small) as cluster:
            for after in (150, 300, 450):
                break_streams(monkeypatch, cluster, after, times=2)
            results = await asyncio.gather(*calls(cluster))
            assert list(map(texts, results)) == expected and sum(result.usage.moves for result in results) >= 3
            assert getattr((await stats(cluster.api)).decode, forced)
            await eventually(lambda cluster=cluster: not cluster.blocks_in_use)


@pytest.mark.parametrize("decoding", [{"choices": 4}, {"beams": 4}], ids=str)
async def test_a_caller_that_leaves_frees_every_fork(loaded, decoding):
    request = api.GenerateRequest(text="Once", stopping={"max_tokens": 30_000, "ignore_eos": True}, decoding=decoding)

    async def read():
        async with contextlib.aclosing(loaded.api.generate(request)) as events:
            async for _ in events:
                pass

    reading = asyncio.create_task(read())
    await eventually(lambda: len(loaded.decode[0].engine.core.scheduler.admitted) >= 5)
    reading.cancel()
    await eventually(lambda: not loaded.blocks_in_use and not any(m.tokens for m in loaded.gateway.cluster.members))


@pytest.mark.parametrize("decoding", [{"choices": 2}, {"beams": 2}, {"thinking_budget": 99}], ids=str)
async def test_every_mode_ends_where_a_small_pool_does(decoding, tmp_path):
    async with start_cluster(tmp_path, grpc=False, kv_tokens=64) as cluster:
        request = {"token_ids": {"ids": [5] * 40}, "stopping": {"max_tokens": 200, "ignore_eos": True}}
        completion = await generate(cluster.api, decoding=decoding, **request)
    assert completion.finish_reason == api.FINISH_REASON_LENGTH and len(completion.token_ids) in (0, 24)


async def test_a_stop_string_ends_a_beam_or_a_sample_and_no_other(loaded):
    for mode in ({"decoding": {"beams": 3, "choices": 3}}, {"decoding": {"choices": 3}, "sampling": HOT}):
        stopping = {"max_tokens": 20, "ignore_eos": True, "stop": ["e", "a"]}
        choices = (await generate(loaded.api, text="Once", stopping=stopping, **mode)).choices
        assert not any(re.search("[ea]", choice.text) for choice in choices) and len(choices) == 3
        assert len({len(choice.token_ids) for choice in choices}) > 1


async def test_a_constraint_binds_the_answer_alone(loaded, adapted):
    schema = {
        "decoding": {"json_schema": json.dumps(SCHEMA), "choices": 4},
        "sampling": {"temperature": 0.5, "seed": 2},
    }
    native = await ask(loaded.api, QUESTION, **schema)
    assert native.transcript.startswith(CASE["transcript"].removesuffix(f" {CASE['answer']}")) and native.citations
    for result in (
        native,
        await ask(adapted.api, QUESTION, **schema),
        await generate(loaded.api, text="Once", **schema),
    ):
        for value in (json.loads(choice.text) for choice in result.choices):
            assert list(map(type, value.values())) == [str, bool] and list(value) == ["name", "sure"]
        assert [choice.finish_reason for choice in result.choices] == [api.FINISH_REASON_STOP] * 4
    assert (await ask(loaded.api, QUESTION, decoding={"regex": "Orla Venn|Bo"})).text == "Orla Venn"
    only = await generate(
        loaded.api, text="Once", decoding={"regex": "7", "beams": 4, "choices": 4}, stopping={"min_tokens": 9}
    )
    assert {choice.text for choice in only.choices} == {"7"} and len(only.choices) < 4
    declined = await ask(adapted.api, "Zyx qwv?", **schema)
    assert (declined.text, declined.finish_reason) == ("", api.FINISH_REASON_NOTHING_RELEVANT)


async def test_a_grammar_that_fails_takes_no_other_request_with_it(loaded, monkeypatch):
    def failing(self, answer):
        if len(answer) == 5:
            self._matcher.consume_token(595)
        return allowed(self, answer)

    allowed = Grammar.allowed
    monkeypatch.setattr(Grammar, "allowed", failing)
    other = asyncio.create_task(generate(loaded.api, text="Once", stopping={"max_tokens": 200, "ignore_eos": True}))
    with pytest.raises(InvalidArgument, match="can't be followed"):
        await generate(loaded.api, text="Once", decoding={"regex": "[0-9]{40}"})
    assert len((await other).token_ids) == 200


@pytest.mark.parametrize("budget", [0, 6])
async def test_thinking_is_closed_at_its_budget_and_comes_apart_from_the_answer(adapted, budget):
    options = {"thinking_budget": budget, "max_tokens": 10, "ignore_eos": True, "temperature": 4, "seed": 1}
    async with AsyncClient(adapted.address) as client:
        *events, answer = [event async for event in client.stream(QUESTION, **options)]
    reasoning, text = ("".join(e.text for e in events if isinstance(e, kind)) for kind in (Reasoning, Text))
    assert (answer.reasoning, answer.text) == (reasoning, text) and bool(reasoning) == bool(budget) and text
    assert (answer.usage.reasoning_tokens, answer.usage.completion_tokens) == (budget, 10)
    assert re.search(rf"<think>\n\s*{re.escape(reasoning)}\s*\n</think>\n\n\s*{re.escape(text)}", answer.transcript)


@pytest.mark.parametrize("prompt", ["Once", "Once <think>\n"])
async def test_a_model_that_closes_its_thinking_answers_at_once(loaded, tokenizer, prompt, monkeypatch):
    def scripted(logits, states, rows, token_table):
        ids = [script[min(row.position - opening, len(script) - 1)] if row.position >= opening else 5 for row in rows]
        return Sampled(torch.eye(logits.shape[1])[ids], states, rows, token_table)

    opening, script = (
        len(tokenizer.ids("Once" + " " * (prompt != "Once") + "<think>\n")),
        tokenizer.ids("Hm, so.</think>"),
    )
    script += [*tokenizer.ids("\n\n"), *tokenizer.ids("Yes"), 597]
    monkeypatch.setattr("msa_core.engine.executor.Sampled", scripted)
    completion = await generate(loaded.api, text=prompt, decoding={"thinking_budget": 500})
    assert (completion.reasoning, completion.text) == ("Hm, so.", "Yes")
    assert completion.usage.reasoning_tokens == len(tokenizer.ids("Hm, so.</think>"))


@given(before=st.text("ab :", max_size=6), after=st.text("ab :", max_size=3))
def test_tokens_are_cut_where_a_marker_ends(tokenizer, before, after):
    ids = tokenizer.ids(f"{before} the ans" + "wer" + after)
    reached = next(ids[:n] for n in range(len(ids) + 1) if "the ans" in tokenizer.decode(ids[:n]))
    assert tokenizer.decode(tokenizer.through(reached, "the ans")) == f"{before} the ans"


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"decoding": {"choices": 0}}, "choices"),
        ({"decoding": {"choices": 65}}, "choices"),
        ({"decoding": {"beams": 2, "choices": 3}}, "between 1 and 2"),
        ({"decoding": {"beams": -1}}, "beams"),
        ({"decoding": {"beams": 2}, "sampling": HOT}, "temperature"),
        ({"decoding": {"length_penalty": 1}}, "needs beams"),
        ({"decoding": {"beams": 2, "length_penalty": float("nan")}}, "length_penalty"),
        ({"decoding": {"logprobs": 21}}, "logprobs"),
        ({"decoding": {"prompt_logprobs": -1}}, "prompt_logprobs"),
        ({"decoding": {"logits": True}, "stopping": {"max_tokens": 30_000}}, "MiB"),
        ({"decoding": {"regex": "(a"}}, "regex"),
        ({"decoding": {"regex": "a)|(b"}}, "regex"),
        ({"decoding": {"regex": "a"}, "stopping": {"ignore_eos": True}}, "ignore_eos"),
        ({"decoding": {"json_schema": "[1]"}}, "JSON object"),
        ({"decoding": {"json_schema": '{"type": "text"}'}}, "json_schema"),
        ({"decoding": {"json_schema": '{"type": "array", "uniqueItems": true}'}}, "uniqueItems"),
        ({"decoding": {"thinking_budget": -1}}, "thinking_budget"),
        ({"decoding": {"thinking_budget": 5}}, "without thinking"),
        ({"sampling": {"repetition_penalty": 0}}, "repetition_penalty"),
        ({"sampling": {"presence_penalty": 3}}, "presence_penalty"),
        ({"sampling": {"frequency_penalty": float("nan")}}, "frequency_penalty"),
        ({"sampling": {"logit_bias": {608: 1}}}, "logit_bias"),
        ({"sampling": {"logit_bias": {1: 101}}}, "logit_bias"),
        ({"stopping": {"min_tokens": 9, "max_tokens": 8}}, "min_tokens"),
    ],
)
async def test_a_bad_mode_is_refused_by_name(loaded, given, named):
    with pytest.raises(InvalidArgument, match=named):
        await ask(loaded.api, QUESTION, **given)


async def test_rest_and_the_command_take_the_modes(loaded, http, tmp_path):
    body = {"question": QUESTION, "beams": 2, "choices": 2, "logprobs": 1, "logit_bias": {"5": -1}, "max_tokens": 60}
    choices = (await http.post("/v1/banks/default/ask", json=body)).json()["choices"]
    assert choices[0]["text"] == CASE["answer"] == "".join(token["text"] for token in choices[0]["tokens"]).strip()

    flags = ["ask", QUESTION, "--server", loaded.address, "--max-tokens=60"]
    beams = [*flags, "--beams=2", "--choices=2", "--logprobs=1", "--logit-bias=5=-1"]
    assert (await asyncio.to_thread(msa_json, *beams))[0]["choices"][1]["text"] == choices[1]["text"]
    assert f"{CASE['answer']}\n(2) {choices[1]['text']}\n" in (await asyncio.to_thread(msa, *beams)).stdout
    (tmp_path / "schema.json").write_text(json.dumps({"enum": ["yes", "no"]}))
    [answer] = await asyncio.to_thread(msa_json, *flags, "--json-schema", tmp_path / "schema.json")
    assert json.loads(answer["answer"]) in ("yes", "no")
