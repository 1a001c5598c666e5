"""What programs that were written for vLLM send beyond the OpenAI API."""

import pytest

from tests.support import tiny
from tests.support.cluster import start_cluster
from tests.support.web import http_client, serving_http

TEXT = tiny.CORPUS[26]


@pytest.fixture
def post(http):
    async def call(path, **body):
        response = await http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    return call


@pytest.fixture
def complete(post):
    return lambda **body: post("/v1/completions", **{"max_tokens": 12, "ignore_eos": True} | body)


async def test_tokens_go_there_and_back_and_are_those_that_a_request_counts(post, complete, http):
    found = await post("/tokenize", prompt=TEXT, return_token_strs=True)
    assert found["count"] == len(found["token_strs"]) == (await complete(prompt=TEXT))["usage"]["prompt_tokens"]
    assert await post("/detokenize", tokens=found["tokens"]) == {"prompt": TEXT}
    messages = [{"role": "user", "content": TEXT}]
    chat = await post("/v1/chat/completions", messages=messages, memory=False, max_tokens=1)
    assert (await post("/tokenize", messages=messages))["count"] == chat["usage"]["prompt_tokens"]
    assert (await http.get("/version")).json()["version"]
    for path, body in (("/tokenize", {}), ("/detokenize", {"tokens": [10**7]}), ("/detokenize", {"tokens": [-1]})):
        assert (await http.post(path, json=body)).status_code == 400


async def test_a_list_of_prompts_gets_what_each_would_alone(post, complete):
    texts = tiny.CORPUS[:3]
    alone = [await complete(prompt=text) for text in texts]
    for prompts in (texts, [(await post("/tokenize", prompt=text))["tokens"] for text in texts]):
        together = await complete(prompt=prompts)
        assert [(choice["index"], choice["text"]) for choice in together["choices"]] == [
            (index, reply["choices"][0]["text"]) for index, reply in enumerate(alone)
        ]
        assert together["usage"]["total_tokens"] == sum(reply["usage"]["total_tokens"] for reply in alone)


async def test_a_truncated_prompt_keeps_its_end(post, complete):
    tokens = (await post("/tokenize", prompt=TEXT))["tokens"]
    cut, short = await complete(prompt=TEXT, truncate_prompt_tokens=4), await complete(prompt=tokens[-4:])
    assert (cut["choices"], cut["usage"]["prompt_tokens"]) == (short["choices"], 4)


async def test_control_tokens_can_be_left_out_and_a_token_sequence_stops(post, complete):
    [control] = (await post("/tokenize", prompt="<|im_start|>", parse_control_tokens=True))["tokens"]
    forced = {"prompt": TEXT, "max_tokens": 3, "logit_bias": {control: 100}}
    assert (await complete(**forced))["choices"][0]["text"] == "<|im_start|>" * 3
    assert (await complete(**forced, skip_special_tokens=True))["choices"][0]["text"] == ""
    for stop in ([control, control], [[5, 6], [control, control]]):
        stopped = await complete(**forced | {"max_tokens": 9}, stop=stop)
        assert (stopped["choices"][0]["finish_reason"], stopped["usage"]["completion_tokens"]) == ("stop", 2)


async def test_a_served_name_hides_the_models_path(tmp_path):
    async with (
        start_cluster(tmp_path, grpc=False, gateway={"served_names": ("house", "older")}) as cluster,
        serving_http(cluster.gateway) as server,
        http_client(server) as http,
    ):
        listed = await http.get("/v1/models")
        reply = await http.post("/v1/completions", json={"model": "older", "prompt": "a", "max_tokens": 1})
        refused = await http.post("/v1/completions", json={"model": "other", "prompt": "a"})
    assert [card["id"] for card in listed.json()["data"]] == ["house", "older"] and reply.json()["model"] == "older"
    assert refused.status_code == 404 and all(str(tiny.MODEL) not in each.text for each in (listed, reply, refused))
