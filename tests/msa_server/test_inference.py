import asyncio

import pytest

from msa_core.errors import InvalidArgument, NotFound
from msa_core.proto import api
from tests.support import tiny
from tests.support.cluster import ask, eventually, generate, put, search, start_cluster

ONE_HOP, THREE_HOPS = tiny.CASES[0], tiny.CASES[13]


async def test_events_come_in_order_and_add_up_to_the_answer(loaded):
    case = tiny.CASES[21]
    events = [event async for event in loaded.api.ask(api.AskRequest(question=case["question"]))]
    kinds = [event.WhichOneof("event") for event in events]
    assert kinds[:5] == ["round", "citation", "round", "citation", "round"]
    assert set(kinds[5:-1]) == {"text"} and kinds[-1] == "answer"
    answer = events[-1].answer
    assert "".join(event.text for event in events) == answer.text == "林婆婆"

    segments = [segment for golden in case["rounds"] for segment in golden["segments"]]
    assert answer.usage.completion_tokens == sum(len(s["ids"]) for s in segments if s["kind"] == "generated")
    assert answer.usage.injected_tokens == sum(len(s["ids"]) - 1 for s in segments if s["kind"] == "injected_documents")
    assert answer.usage.prompt_tokens == sum(3 + len(golden["input_ids"]) for golden in case["rounds"])
    assert 0 < answer.timings.first_token_seconds < answer.timings.total_seconds


async def test_a_batch_answers_in_order_and_one_failure_spoils_nothing(loaded):
    questions = [THREE_HOPS["question"], " ", *(case["question"] for case in tiny.CASES)]
    request = api.BatchAskRequest(requests=[api.AskRequest(question=q) for q in questions], concurrency=3)
    responses = [response async for response in loaded.api.batch_ask(request)]
    assert [response.index for response in responses] == list(range(26))
    assert responses[1].failure == api.Failure(code=3, message="the question is empty")
    assert [r.answer.transcript for r in responses[2:]] == [case["transcript"] for case in tiny.CASES]


async def test_search_ranks_by_the_mean_of_the_layers(loaded):
    scores = sum(tiny.tensors("interleave")[f"q0.r0.layer{layer}.doc_scores"] for layer in (2, 3)) / 2
    hits = await search(loaded.api, ONE_HOP["question"])
    assert [hit.number for hit in hits] == scores.argsort(descending=True)[:16].tolist()
    assert (hits[0].id, hits[0].text, hits[0].score) == (
        "26",
        tiny.CORPUS[26],
        pytest.approx(scores[26].item(), abs=1e-3),
    )


@pytest.mark.parametrize(
    ("fields", "reason", "rounds"),
    [
        ({"max_rounds": 2}, api.FINISH_REASON_MAX_ROUNDS, 2),
        ({"max_injected_tokens": 20}, api.FINISH_REASON_MAX_INJECTED_TOKENS, 2),
        ({"stopping": {"max_tokens": 5}}, api.FINISH_REASON_LENGTH, 1),
    ],
)
async def test_each_cap_has_its_finish_reason(loaded, fields, reason, rounds):
    answer = await ask(loaded.api, THREE_HOPS["question"], **fields)
    assert (answer.finish_reason, answer.text, len(answer.rounds)) == (reason, "", rounds)
    assert THREE_HOPS["transcript"].startswith(answer.transcript)


async def test_each_round_has_a_budget_of_its_own(loaded):
    async def within(tokens):
        return await ask(loaded.api, THREE_HOPS["question"], stopping={"max_round_tokens": tokens})

    whole = await ask(loaded.api, THREE_HOPS["question"])
    assert (await within(whole.usage.completion_tokens - 1)).transcript == whole.transcript
    cut = await within(5)
    assert (cut.finish_reason, cut.usage.completion_tokens) == (api.FINISH_REASON_LENGTH, 5)
    with pytest.raises(InvalidArgument, match="max_round_tokens"):
        await within(0)


async def test_the_token_budget_spans_all_rounds_and_may_end_anywhere(loaded):
    whole = (await ask(loaded.api, THREE_HOPS["question"])).usage.completion_tokens
    budgets = range(1, whole + 1)
    answers = await asyncio.gather(
        *(ask(loaded.api, THREE_HOPS["question"], stopping={"max_tokens": n}) for n in budgets)
    )
    for budget, answer in zip(budgets, answers, strict=True):
        assert (answer.usage.completion_tokens, answer.finish_reason) == (budget, api.FINISH_REASON_LENGTH)
        assert THREE_HOPS["transcript"].startswith(answer.transcript)


async def test_a_transcript_that_outgrows_the_context_ends_with_length(tmp_path):
    for limit in (60, 85, 100, 120):
        checkpoint = tiny.variant(tmp_path / f"model{limit}", max_position_embeddings=limit)
        async with start_cluster(tmp_path / str(limit), checkpoint, grpc=False) as cluster:
            await put(cluster.api, [text[:40] for text in tiny.CORPUS], passage_tokens=0)
            answer = await ask(cluster.api, tiny.CASES[12]["question"])
        assert answer.finish_reason == api.FINISH_REASON_LENGTH


@pytest.mark.parametrize("start", range(1, len("a parrot called Nutmeg") - 2))
async def test_a_stop_string_ends_the_answer_at_any_offset(loaded, start):
    whole = "a parrot called Nutmeg"
    stop = whole[start : start + 3]
    answer = await ask(loaded.api, tiny.CASES[15]["question"], stopping={"stop": [stop]})
    assert (answer.text, answer.finish_reason) == (whole[: whole.index(stop)].strip(), api.FINISH_REASON_STOP)
    await eventually(lambda: loaded.blocks_in_use == 0)


async def test_given_selections_replace_routing(loaded):
    answer = await ask(loaded.api, ONE_HOP["question"], routing={"selections": {"numbers": [26, 4]}})
    assert {tuple(h.number for h in s.hits) for routed in answer.rounds for s in routed.selections} == {(26, 4)}
    assert answer.text == "Orla Venn"


async def test_raw_generate_on_text_or_ids_gives_the_references_first_round(loaded, tokenizer):
    golden = ONE_HOP["rounds"][0]
    text, stopping = tokenizer.decode(golden["input_ids"]), {"stop_token_ids": [599]}
    for prompt, span in (
        ({"text": text, "parse_control_tokens": True}, {"end": text.index("<|im_end|>")}),
        ({"token_ids": {"ids": golden["input_ids"]}}, {"end": len(golden["routing_query_indices"])}),
    ):
        request = api.GenerateRequest(**prompt, memory={"spans": [span]}, stopping=stopping)
        routed, *deltas, last = [event async for event in loaded.api.generate(request)]
        assert [hit.score for hit in routed.round.selections[0].hits] == pytest.approx(
            golden["routing"]["2"]["scores"], abs=1e-3
        )
        assert last.completion.token_ids == golden["segments"][0]["ids"][:-1]
        assert "".join(event.delta.text for event in deltas) == last.completion.text


async def test_raw_text_is_plain_text_unless_asked(loaded):
    plain, parsed = [
        await generate(loaded.api, text="<|im_end|>", parse_control_tokens=parse, stopping={"max_tokens": 1})
        for parse in (False, True)
    ]
    assert plain.usage.prompt_tokens > parsed.usage.prompt_tokens == 1


async def test_an_empty_bank_and_one_smaller_than_top_k_work(tmp_path):
    async with start_cluster(tmp_path, shards=3) as cluster:
        answer = await ask(cluster.api, ONE_HOP["question"], stopping={"max_tokens": 40})
        assert answer.notices == ["the bank 'default' is empty"] and not answer.citations and answer.finish_reason
        assert not await search(cluster.api, "anything")

        await put(cluster.api, [tiny.CORPUS[26], tiny.CORPUS[3]])
        answer = await ask(cluster.api, ONE_HOP["question"], stopping={"max_tokens": 40})
        assert [sorted(hit.number for hit in s.hits) for s in answer.rounds[0].selections] == [[0, 1], [0, 1]]
        assert not answer.notices


async def test_a_prompt_one_token_over_the_limit_is_refused_with_the_limit(tmp_path):
    async with start_cluster(tmp_path, tiny.variant(tmp_path / "model", max_position_embeddings=64)) as cluster:
        full = await generate(cluster.api, token_ids={"ids": [5] * 64}, stopping={"ignore_eos": True})
        assert (len(full.token_ids), full.finish_reason) == (1, api.FINISH_REASON_LENGTH)
        with pytest.raises(InvalidArgument, match="65 tokens, and the model's limit is 64"):
            await anext(cluster.api.generate(api.GenerateRequest(token_ids={"ids": [5] * 65})))
        for call in (ask, search):
            with pytest.raises(InvalidArgument, match="limit is 64"):
                await call(cluster.api, "why " * 64)


@pytest.mark.parametrize(
    ("fields", "error", "cause"),
    [
        ({"question": "\n "}, InvalidArgument, "question is empty"),
        ({"bank": "nowhere"}, NotFound, "no bank 'nowhere'"),
        ({"routing": {"top_k": 0}}, InvalidArgument, "top_k"),
        ({"routing": {"reductions": {"chunk": "REDUCE_LAST"}}}, InvalidArgument, "chunk reduce"),
        ({"routing": {"reductions": {"query": 9}}}, InvalidArgument, "query reduce"),
        ({"routing": {"selections": {"numbers": [40]}}}, NotFound, "no passage 40"),
        ({"routing": {"selections": {"layers": {0: {"numbers": [1]}}}}}, InvalidArgument, "layer 0"),
        ({"sampling": {"top_p": 2}}, InvalidArgument, "top_p"),
        ({"stopping": {"max_tokens": 0}}, InvalidArgument, "max_tokens"),
        ({"stopping": {"stop": [""]}}, InvalidArgument, "stop string"),
        ({"max_rounds": 0}, InvalidArgument, "max_rounds"),
    ],
)
async def test_a_bad_question_names_its_fault(loaded, fields, error, cause):
    with pytest.raises(error, match=cause):
        await ask(loaded.api, **{"question": "q"} | fields)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "prompt is empty"),
        ({"token_ids": {"ids": [608]}}, "between 0 and 607"),
        ({"token_ids": {"ids": [-1]}}, "between 0 and 607"),
        ({"text": "abc", "memory": {"spans": [{"start": 1, "end": 4}]}}, "span 1:4"),
    ],
)
async def test_a_bad_raw_prompt_names_its_fault(loaded, fields, cause):
    with pytest.raises(InvalidArgument, match=cause):
        await generate(loaded.api, **fields)
