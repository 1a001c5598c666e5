"""An answer is never passed off as something that it isn't."""

import asyncio
import json

import pytest

from msa_core.errors import Unavailable
from msa_core.proto import api
from msa_server.http.openai.banks import ChatBanks
from tests.support import tiny
from tests.support.cluster import ask, break_streams, generate, hold, put, start_cluster
from tests.support.command import msa
from tests.support.web import http_client, serving_http

CHAT = {"messages": [{"role": "user", "content": tiny.CASES[0]["question"]}], "max_tokens": 60}
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}


async def test_a_chat_waits_for_a_banks_first_documents_or_says_that_it_had_none(tmp_path, monkeypatch):
    async with (
        start_cluster(tmp_path, grpc=False) as cluster,
        serving_http(cluster.gateway) as web,
        http_client(web) as http,
    ):
        assert (await http.post("/v1/chat/completions", json=CHAT)).json()["notices"] == []
        await put(cluster.api, tiny.CORPUS[:1], "other")
        assert "without documents" in (await http.post("/v1/chat/completions", json=CHAT)).json()["notices"][0]

        _, gate = hold(monkeypatch, cluster.prefill[0], "encode")
        await put(cluster.api, tiny.CORPUS, background=True)
        chat = asyncio.create_task(http.post("/v1/chat/completions", json=CHAT))
        with pytest.raises(Unavailable, match="still loading"):
            await ChatBanks(cluster.gateway, patience=0.3).await_loaded("default")
        assert not chat.done()
        gate.set()
        assert (await chat).json()["citations"]


async def test_a_constrained_answer_that_is_declined_or_never_comes_is_a_refusal(tmp_path):
    body = {"messages": [{"role": "user", "content": "Zebra quux?"}], "response_format": SCHEMA}
    async with (
        start_cluster(
            tmp_path, tiny.ordinary(tmp_path / "model"), corpus=tiny.CORPUS[:8], gateway={"encoders": tiny.NO_ENCODERS}
        ) as cluster,
        serving_http(cluster.gateway) as web,
        http_client(web) as http,
    ):
        message = (await http.post("/v1/chat/completions", json=body)).json()["choices"][0]["message"]
        assert message["content"] is None and "no passage is relevant" in message["refusal"]
        streamed = await http.post("/v1/chat/completions", json=body | {"stream": True})
        assert json.loads(streamed.text.split("\n\n")[0].removeprefix("data: "))["choices"][0]["delta"] == message
        body["messages"] += [message, *body["messages"]]
        assert (await http.post("/v1/chat/completions", json=body)).is_success

        flags = ("ask", "Zebra quux?", "--server", cluster.address, "--json-schema", '{"type": "object"}')
        for more in ((), ("--json",), ("--min-relevance=0", "--max-tokens=1")):
            result = await asyncio.to_thread(msa, *flags, *more, check=False)
            assert result.returncode == 1 and "no answer of the form" in result.stderr


async def test_a_native_model_that_doesnt_get_to_a_constrained_answer_refuses(loaded):
    question = tiny.CASES[0]["question"]
    assert "rounds" in (await ask(loaded.api, question, max_rounds=1, decoding={"regex": "[a-z]+"})).refusal
    assert not (await ask(loaded.api, question, max_rounds=1)).refusal


async def test_several_choices_are_sampled_unless_a_temperature_of_0_is_given(loaded, http):
    async def texts(**more):
        body = {"prompt": "Once", "n": 3, "seed": 1, "max_tokens": 24, "ignore_eos": True, **more}
        return [choice["text"] for choice in (await http.post("/v1/completions", json=body)).json()["choices"]]

    assert await texts() == await texts(temperature=1)
    assert len(set(await texts())) > 1 == len(set(await texts(temperature=0)))
    stopping = {"max_tokens": 24, "ignore_eos": True}
    completion = await generate(
        loaded.api, text="Once", decoding={"choices": 3}, sampling={"seed": 1}, stopping=stopping
    )
    assert [choice.text for choice in completion.choices] == await texts()


@pytest.mark.parametrize("difference", [{"weights": "int8"}, {"kv_dtype": "int8"}, {"attention": "torch"}], ids=str)
async def test_nodes_that_compute_differently_are_named_and_no_request_moves_between_them(difference, tmp_path):
    request = {"text": "Once", "stopping": {"max_tokens": 30, "ignore_eos": True}}
    async with start_cluster(tmp_path, grpc=False, weights="full") as cluster:
        assert not (await cluster.api.status(api.StatusRequest())).warnings
        cluster.gateway.cluster.meet([await cluster.start_decode(**difference)])
        status = await cluster.api.status(api.StatusRequest())
        kinds = {node.arithmetic for node in status.nodes if node.role == "decode"}
        assert len(kinds) == 2 and all(kind in status.warnings[0] for kind in kinds)
        with pytest.MonkeyPatch.context() as patch:
            called = break_streams(patch, cluster, after=5)
            assert (await generate(cluster.api, **request)).usage.moves == 1
        assert len(called) == 2 and called[0] is called[1]
