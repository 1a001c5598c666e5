"""What stock clients send: awkward chats, banks as models, embeddings, reranking, and Anthropic's API."""

import json
from pathlib import Path

import anthropic
import numpy
import openai
import pytest
import torch

from msa_core.checkpoint.encoder_files import EncoderFiles
from msa_core.models.encoders import SentenceEncoder
from msa_core.proto import api
from tests.support import tiny
from tests.support.cluster import put, start_cluster
from tests.support.web import events_of, http_client, openai_client, serving_http

REQUESTS = list(map(json.loads, (Path(__file__).parent.parent / "data/files/requests.jsonl").read_text().splitlines()))
QUESTION = tiny.CASES[0]["question"]
ASKED = {"model": "default", "max_tokens": 99, "messages": [{"role": "user", "content": QUESTION}]}


@pytest.fixture(scope="module")
async def smol_http(smol, tmp_path_factory):
    async with (
        start_cluster(tmp_path_factory.mktemp("smol"), smol, grpc=False, one_engine=True) as cluster,
        serving_http(cluster.gateway) as server,
        http_client(server) as http,
    ):
        yield http


@pytest.fixture
async def claude(web):
    async with anthropic.AsyncAnthropic(base_url=web.url, api_key="none", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("case", [each for each in REQUESTS if "documents" not in each], ids=lambda case: case["kind"])
async def test_an_awkward_request_gets_its_right_result(smol_http, case):
    body = case["body"]
    response = await smol_http.post(case["path"], json=body)
    assert response.status_code == case["status"], response.text
    if case["status"] != 200:
        assert response.json()["error"]["code"] == "context_length_exceeded"
    elif body.get("stream"):
        assert response.text.endswith("data: [DONE]\n\n")
    elif "prompt" in body:
        assert [choice["index"] for choice in response.json()["choices"]] == [0, 1]
    else:
        [choice] = response.json()["choices"]
        text = choice["message"]["content"]
        assert text.strip()
        if body.get("logprobs"):
            assert b"".join(bytes(token["bytes"]) for token in choice["logprobs"]["content"]).startswith(text.encode())
        if "top_p" in body:
            sampled = await smol_http.post(case["path"], json=body | {"temperature": 2})
            assert sampled.json()["choices"][0]["message"]["content"] == text
        prompt = await smol_http.post("/tokenize", json={"messages": body["messages"]})
        shown = (await smol_http.post("/detokenize", json={"tokens": prompt.json()["tokens"]})).json()["prompt"]
        assert all((message["content"] or "") in shown for message in body["messages"])


async def test_a_bank_is_a_model_whose_replies_show_their_sources(tmp_path):
    async with start_cluster(tmp_path, grpc=False) as cluster, serving_http(cluster.gateway) as server:
        names = {26: "[a](b) `c`\n.md"}
        await put(cluster.api, {names.get(index, index): text for index, text in enumerate(tiny.CORPUS)}, "notes")
        await put(cluster.api, {"a": "a"}, "hidden")
        for name, grant in (("root", {"bank": "*", "scope": 3}), ("reader", {"bank": "notes", "scope": 1})):
            made = await cluster.gateway.create_key(api.CreateKeyRequest(key={"name": name, "grants": [grant]}))
        async with openai_client(server, api_key=made.secret) as sdk:
            assert [model.id async for model in sdk.models.list()] == [str(tiny.MODEL), "bank:notes"]
            reply = await sdk.chat.completions.create(**ASKED | {"model": "bank:notes"})
            text = reply.choices[0].message.content
            assert (reply.model, text) == ("bank:notes", "Orla Venn\n\nSources:\n- `[a](b) 'c' .md`")
            chunks = await sdk.chat.completions.create(**ASKED | {"model": "bank:notes"}, stream=True)
            assert "".join([chunk.choices[0].delta.content or "" async for chunk in chunks]) == text

            async def prompt_tokens(earlier):
                turns = [*ASKED["messages"], {"role": "assistant", "content": earlier}, *ASKED["messages"]]
                return (
                    await sdk.chat.completions.create(**ASKED | {"messages": turns}, extra_body={"memory": False})
                ).usage.prompt_tokens

            assert await prompt_tokens(text) == await prompt_tokens("Orla Venn")
            with pytest.raises(openai.PermissionDeniedError):
                await sdk.models.retrieve("bank:hidden")


async def test_embeddings_and_scores_are_the_retrieval_models_own(web, smol_http):
    encoder, texts = SentenceEncoder(EncoderFiles.open(str(tiny.ENCODER), ""), torch.device("cpu")), tiny.CORPUS[:3]
    async with openai_client(web) as sdk:
        packed = await sdk.embeddings.create(model="default", input=[*texts, "long " * 5000])
        plain = await sdk.embeddings.create(model=packed.model, input=texts[1], encoding_format="float")
        for given, cause in (({"input": [[1, 2]]}, "takes text"), ({"input": "a", "dimensions": 3}, "dimensions")):
            with pytest.raises(openai.BadRequestError, match=cause):
                await sdk.embeddings.create(model="default", **given)
        with pytest.raises(openai.NotFoundError):
            await sdk.embeddings.create(model="text-embedding-3-small", input="a")
    expected = [encoder.vectors(encoder.texts([text])[0])[0] for text in texts]
    numpy.testing.assert_allclose([each.embedding for each in packed.data[:3]], expected, atol=1e-4)
    numpy.testing.assert_allclose(plain.data[0].embedding, expected[1], atol=1e-4)
    assert numpy.linalg.norm(packed.data[3].embedding) == pytest.approx(1) and packed.usage.total_tokens > 5000

    async def reranked(**more):
        return (await smol_http.post("/v1/rerank", json={"query": QUESTION, "documents": texts} | more)).json()[
            "results"
        ]

    results = await reranked()
    scores = [result["relevance_score"] for result in results]
    assert scores == sorted(scores, reverse=True) and 0 < scores[-1] < scores[0] < 1
    assert [result["document"]["text"] for result in results] == [texts[result["index"]] for result in results]
    assert await reranked(documents=[{"text": text} for text in texts], top_n=1) == results[:1]


async def test_a_message_answers_from_the_bank_streamed_or_not(claude, http):
    reply = await claude.messages.create(**ASKED, metadata={"user_id": "a"}, service_tier="auto")
    type(reply).model_validate(reply.to_dict())
    assert ([block.text for block in reply.content], reply.stop_reason) == (["Orla Venn"], "end_turn")
    assert reply.citations[0]["id"] == "26" and reply.usage.output_tokens > 0
    async with claude.messages.stream(**ASKED, stop_sequences=["Venn"]) as stream:
        streamed = await stream.get_final_message()
    assert (streamed.content[0].text, streamed.stop_reason, streamed.stop_sequence) == ("Orla", "stop_sequence", "Venn")
    names = [name for name, _ in events_of(await http.post("/v1/messages", json=ASKED | {"stream": True}))]
    assert names[:2] + names[-3:] == [
        "message_start",
        "content_block_start",
        "content_block_stop",
        "message_delta",
        "message_stop",
    ]

    image = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
    with pytest.raises(anthropic.BadRequestError, match="the type 'image'"):
        await claude.messages.create(**ASKED | {"messages": [{"role": "user", "content": [image]}]})


async def test_a_message_uses_a_tool_and_reads_its_result(claude):
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    asked = ASKED | {"tools": [{"name": "light", "input_schema": schema}], "extra_body": {"memory": False}}
    reply = await claude.messages.create(**asked, tool_choice={"type": "any"})
    async with claude.messages.stream(**asked, tool_choice={"type": "tool", "name": "light"}) as stream:
        [streamed] = (await stream.get_final_message()).content
    [used] = reply.content
    assert (reply.stop_reason, used.name, list(used.input), streamed.input) == ("tool_use", "light", ["on"], used.input)

    result = {"type": "tool_result", "tool_use_id": used.id, "content": [{"type": "text", "text": "It is on. " * 20}]}
    turns = [*ASKED["messages"], {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    usage = (await claude.messages.create(**asked | {"messages": turns, "max_tokens": 1})).usage
    counted = await claude.messages.count_tokens(model="default", messages=turns, tools=asked["tools"])
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens > 100


async def test_a_last_message_of_the_assistants_is_continued(smol_http):
    turns = [{"role": "user", "content": "Count to five."}, {"role": "assistant", "content": "1, 2, 3,"}]
    reply = await smol_http.post("/v1/messages", json={"messages": turns, "max_tokens": 2})
    assert (reply.json()["content"][0]["text"], reply.json()["stop_reason"]) == (" 4", "max_tokens")
