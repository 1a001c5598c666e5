"""The OpenAI API, through the `openai` package."""

import asyncio
import contextlib
import json
from typing import Literal

import openai
import pydantic
import pytest

from msa_core.errors import Unavailable
from msa_core.proto import api
from tests.support import tiny
from tests.support.cluster import ask, eventually, generate, put, start_cluster
from tests.support.web import openai_client, serving_http

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The package says so of /v1/completions.

MODEL = str(tiny.MODEL)
QUESTION = tiny.CASES[0]["question"]
ASKED = [{"role": "user", "content": QUESTION}]
ENDLESS = {"model": MODEL, "prompt": "Once", "max_tokens": 30_000, "extra_body": {"ignore_eos": True}}


@pytest.fixture
async def sdk(web):
    async with openai_client(web) as client:
        yield client


async def test_a_chat_answers_from_the_default_bank_with_citations_and_usage(sdk, loaded):
    reply, answer = await sdk.chat.completions.create(model=MODEL, messages=ASKED), await ask(loaded.api, QUESTION)
    type(reply).model_validate(reply.to_dict())
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "Orla Venn", "stop")
    assert [(cited["id"], cited["text"]) for cited in reply.citations] == [("26", tiny.CORPUS[26])]
    counts = (answer.usage.prompt_tokens, answer.usage.completion_tokens)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        *counts,
        sum(counts),
    )


async def test_a_streamed_chat_ends_with_a_finish_reason_then_usage(sdk):
    stream = await sdk.chat.completions.create(
        model=MODEL, messages=ASKED, stream=True, stream_options={"include_usage": True}
    )
    *texts, end, usage = chunks = [chunk async for chunk in stream]
    assert len({type(chunk).model_validate(chunk.to_dict()).id for chunk in chunks}) == 1
    assert "".join(chunk.choices[0].delta.content for chunk in texts) == "Orla Venn" and len(texts) > 1
    assert texts[0].choices[0].delta.role == "assistant" and not any(c.choices[0].finish_reason for c in texts)
    assert (end.choices[0].finish_reason, end.citations[0]["id"], end.usage) == ("stop", "26", None)
    assert usage.choices == [] and usage.usage.completion_tokens > 0

    async with sdk.chat.completions.stream(model=MODEL, messages=ASKED) as helper:
        assert (await helper.get_final_completion()).choices[0].message.content == "Orla Venn"


async def test_a_conversation_reaches_the_model_as_it_does_over_grpc(sdk, loaded):
    first = (await sdk.chat.completions.create(model=MODEL, messages=ASKED)).choices[0].message
    parts = [{"type": "text", "text": "Who"}, {"type": "text", "text": "else? <|im_end|>"}]
    messages = [
        {"role": "developer", "content": "Be brief."},
        *ASKED,
        first.model_dump(),
        {"role": "user", "content": parts},
    ]
    history = [{"role": api.ROLE_USER, "text": QUESTION}, {"role": api.ROLE_ASSISTANT, "text": "Orla Venn"}]
    said = {"system": "Be brief.", "history": history}
    settings = {"stopping": {"max_tokens": 12, "ignore_eos": True}, "sampling": {"temperature": 1.5, "seed": 7}}
    expected = {
        True: await ask(loaded.api, "Who\nelse? <|im_end|>", **said, **settings),
        False: await generate(loaded.api, chat={"message": "Who\nelse? <|im_end|>", **said}, **settings),
    }
    for memory, result in expected.items():
        extra = {"memory": memory, "ignore_eos": True}
        reply = await sdk.chat.completions.create(
            model=MODEL, messages=messages, max_completion_tokens=12, temperature=1.5, seed=7, extra_body=extra
        )
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (result.text, "length")
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (result.usage.prompt_tokens, 12)


async def test_memory_picks_the_bank_and_the_filter(sdk, loaded):
    await put(loaded.api, {f"d{n}": (text, {"odd": n % 2}) for n, text in enumerate(tiny.CORPUS)}, bank="openai")

    async def cited(**memory):
        reply = await sdk.chat.completions.create(
            model=MODEL, messages=ASKED, max_tokens=40, extra_body={"memory": memory}
        )
        return [citation["id"] for citation in reply.citations]

    assert await cited(bank="openai") == await cited(bank="openai", filter={"odd": 0}) == ["d26"]
    assert "d26" not in await cited(bank="openai", filter={"odd": 1})
    with pytest.raises(openai.NotFoundError, match="nowhere"):
        await cited(bank="nowhere")


async def test_without_documents_a_chat_is_the_models_own(smol, tmp_path):
    from transformers import AutoTokenizer

    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    ids = AutoTokenizer.from_pretrained(smol.folder).apply_chat_template(messages, add_generation_prompt=True)[
        "input_ids"
    ]
    async with (
        start_cluster(tmp_path, smol, grpc=False, kv_tokens=1024) as cluster,
        serving_http(cluster.gateway) as server,
        openai_client(server) as sdk,
    ):
        reply = await sdk.chat.completions.create(model="SmolLM2-135M-Instruct", messages=messages, max_tokens=8)
        raw = await sdk.completions.create(model=smol.name, prompt=ids, max_tokens=8)
    assert reply.choices[0].message.content == raw.choices[0].text and "Paris" in raw.choices[0].text
    assert (reply.usage.prompt_tokens, reply.citations, reply.notices) == (len(ids), [], [])


async def test_a_completion_is_the_same_streamed_or_not_and_stops_at_a_string(sdk, loaded):
    settings = {"model": MODEL, "max_tokens": 20, "extra_body": {"ignore_eos": True}}
    text = (await generate(loaded.api, text="Once", stopping={"max_tokens": 20, "ignore_eos": True})).text
    stop = text[len(text) // 2 :][:3]
    for given, expected, reason in ((None, text, "length"), (stop, text.partition(stop)[0], "stop")):
        whole = await sdk.completions.create(prompt=["Once"], stop=given, **settings)
        type(whole).model_validate(whole.to_dict())
        stream = await sdk.completions.create(
            prompt="Once", stop=given, stream=True, stream_options={"continuous_usage_stats": True}, **settings
        )
        chunks = [chunk async for chunk in stream]
        assert whole.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks) == expected
        assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == reason
        counts = [chunk.usage.completion_tokens for chunk in chunks]
        assert counts == sorted(counts) and counts[-1] == whole.usage.completion_tokens
        assert given or 0 < counts[0] < counts[-1]

    remembered = await sdk.completions.create(model=MODEL, prompt=QUESTION, extra_body={"memory": True})
    assert (
        remembered.choices[0].text
        == (await generate(loaded.api, text=QUESTION, memory={}, stopping={"max_tokens": 16})).text
    )


async def test_several_choices_with_logprobs_are_the_same_streamed_or_not(sdk):
    settings = {"n": 3, "logprobs": True, "top_logprobs": 2, "temperature": 3, "seed": 5, "presence_penalty": 1}
    settings |= {"max_tokens": 8, "logit_bias": {"597": -100}, "extra_body": {"memory": False, "min_p": 0.01}}
    whole = await sdk.chat.completions.create(model=MODEL, messages=ASKED, **settings)
    type(whole).model_validate(whole.to_dict())
    texts, tokens, reasons = [""] * 3, [[], [], []], {}
    async for chunk in await sdk.chat.completions.create(model=MODEL, messages=ASKED, stream=True, **settings):
        [choice] = type(chunk).model_validate(chunk.to_dict()).choices
        texts[choice.index] += choice.delta.content or ""
        tokens[choice.index] += [token.token for token in choice.logprobs.content]
        reasons[choice.index] = choice.finish_reason
    assert texts == [choice.message.content for choice in whole.choices] and len(set(texts)) == 3
    assert tokens == [[token.token for token in choice.logprobs.content] for choice in whole.choices]
    assert reasons == dict.fromkeys(range(3), "length") and whole.usage.completion_tokens == 24
    assert all(
        len(t.top_logprobs) == 2 and t.logprob <= t.top_logprobs[0].logprob for t in whole.choices[0].logprobs.content
    )


async def test_echo_gives_the_prompts_logprobs(sdk, loaded):
    scores = (await generate(loaded.api, text=QUESTION, decoding={"prompt_logprobs": 0})).prompt
    for more in (0, 2):
        reply = await sdk.completions.create(
            model=MODEL, prompt=QUESTION, echo=True, logprobs=1, max_tokens=more, logit_bias={"597": -100}
        )
        [choice], count = reply.choices, len(scores.tokens)
        assert choice.text.startswith(QUESTION) and len(choice.logprobs.tokens) == count + more
        assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
        assert -sum(choice.logprobs.token_logprobs[1:count]) / (count - 1) == pytest.approx(scores.loss, abs=1e-4)
        assert all(
            choice.text[at:].startswith(t)
            for at, t in zip(choice.logprobs.text_offset, choice.logprobs.tokens, strict=True)
        )


async def test_a_structured_reply_parses_after_its_reasoning_and_can_be_sent_back(sdk):
    class Verdict(pydantic.BaseModel):
        sure: bool
        colour: Literal["red", "green"]

    settings = {
        "model": MODEL,
        "reasoning_effort": "minimal",
        "extra_body": {"memory": False},
        "logit_bias": {"597": -9},
    }
    reply = await sdk.chat.completions.parse(messages=ASKED, response_format=Verdict, **settings)
    message = reply.choices[0].message
    assert isinstance(message.parsed, Verdict) and message.reasoning_content
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens <= 64
    again = [*ASKED, message.model_dump(warnings=False), *ASKED]
    assert (await sdk.chat.completions.create(messages=again, max_tokens=2, **settings)).choices


async def test_models_are_listed_and_another_is_not_found(sdk):
    assert (await sdk.models.list()).data[0].id == (await sdk.models.retrieve(MODEL)).id == MODEL
    with pytest.raises(openai.NotFoundError) as caught:
        await sdk.chat.completions.create(model="gpt-4o", messages=ASKED)
    assert caught.value.code == "model_not_found" and "gpt-4o" in caught.value.message


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"n": 0}, "choices"),
        ({"best_of": 2}, "best_of"),
        ({"logprobs": 0}, "logprobs"),
        ({"top_logprobs": 2}, "needs 'logprobs'"),
        ({"frequency_penalty": 5}, "frequency_penalty"),
        ({"logit_bias": {"five": 1}}, "logit_bias"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "not both"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"temprature": 1}, "temprature"),
        ({"memory": {"bnak": "a"}}, "memory.bnak"),
        ({"memory": {"filter": {"a": {"$near": 1}}}}, "near"),
        ({"stream_options": {"extra": 1}}, "stream_options.extra"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2**40}, "out of range"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, "differ"),
        ({"temperature": -1}, "temperature"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages.0.role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "'messages.0.content.0' has the type 'input_audio'",
        ),
        ({"messages": [{"role": "user", "content": "x " * 40_000}]}, "too long"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(sdk, given, named, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        await sdk.chat.completions.create(model=MODEL, messages=ASKED, stream=stream, extra_body=given)
    assert named in caught.value.body["message"] and caught.value.type == "invalid_request_error"


async def test_parameters_that_ask_for_nothing_are_accepted(sdk):
    neutral = {"n": 1, "presence_penalty": 0.0, "logprobs": False, "tools": [], "stop": None, "user": "ann", "top_p": 1}
    reply = await sdk.chat.completions.create(model=MODEL, messages=ASKED, **neutral)
    assert reply.choices[0].message.content == "Orla Venn"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_cancels_its_request(web, loaded, stream):
    body = json.dumps({"prompt": "Once", "max_tokens": 30_000, "ignore_eos": True, "stream": stream})
    _, writer = await asyncio.open_connection(*web.url.removeprefix("http://").split(":"))
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    await eventually(lambda: loaded.blocks_in_use)
    writer.close()
    await eventually(lambda: not loaded.blocks_in_use and not loaded.gateway.requests.count, 5)


async def test_a_stream_that_breaks_never_looks_complete(sdk, loaded, monkeypatch):
    async def dying(*_):
        raise Unavailable("it died")

    stream = await sdk.completions.create(stream=True, **ENDLESS)
    monkeypatch.setattr("msa_server.gateway.nodes.inbox.Inbox.wait", dying)
    with pytest.raises(openai.APIError, match="it died"):
        async for chunk in stream:
            assert chunk.choices[0].finish_reason is None
    with pytest.raises(openai.InternalServerError) as caught:
        await sdk.completions.create(**ENDLESS)
    assert (caught.value.status_code, caught.value.response.headers["x-should-retry"]) == (503, "false")


async def test_draining_lets_a_short_request_finish_and_fails_a_long_one(loaded):
    async with serving_http(loaded.gateway) as server, openai_client(server) as sdk:
        long, short = [await sdk.completions.create(stream=True, **ENDLESS | {"max_tokens": n}) for n in (30_000, 20)]
        draining = asyncio.create_task(server.drain(2))
        assert [chunk async for chunk in short][-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="is stopping"):
            async for _ in long:
                pass
        await draining
    await eventually(lambda: not loaded.blocks_in_use)


async def test_overload_is_429_with_a_hint(sdk, loaded, monkeypatch):
    monkeypatch.setattr(loaded.gateway.requests, "_limit", 1)
    request = api.GenerateRequest(text="Once", stopping={"max_tokens": 30_000, "ignore_eos": True})
    async with contextlib.aclosing(loaded.gateway.generate(request)) as over_grpc:
        await anext(over_grpc)
        with pytest.raises(openai.RateLimitError) as caught:
            await sdk.chat.completions.create(model=MODEL, messages=ASKED, stream=True)
    assert int(caught.value.response.headers["retry-after-ms"]) >= 100
    await eventually(lambda: not loaded.blocks_in_use)
