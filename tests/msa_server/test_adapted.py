"""An ordinary checkpoint, with a router fitted to its bank."""

import asyncio

import pytest

from msa_core.errors import InvalidArgument
from msa_core.proto import api
from prefill_node import service
from prefill_node.routing.shards import Shards
from tests.support import tiny
from tests.support.cluster import ask, generate, put, search, start_cluster

NOTES = {
    "boiler": "The boiler was last serviced by Marta Quill on 3 May.",
    "wifi": "The guest wifi password is plum-otter-42.",
    "bins": "Glass is collected on Thursdays, and paper on Mondays.",
}
SHORT = {"max_tokens": 4}


async def test_three_short_notes_are_enough_to_adapt_a_pretrained_model(smol, tmp_path):
    questions = {
        "Who serviced the boiler?": ("boiler", "Marta Quill"),
        "What is the password for the guest wifi?": ("wifi", "plum-otter-42"),
        "When is glass collected?": ("bins", "Thursday"),
    }
    async with start_cluster(tmp_path, smol, shards=2, corpus=NOTES, dtype="float32") as cluster:
        answers = await asyncio.gather(*(ask(cluster.api, q, stopping={"max_tokens": 40}) for q in questions))
    for answer, (id, words) in zip(answers, questions.values(), strict=True):
        assert answer.citations[0].id == id and words in answer.text


@pytest.fixture(scope="module")
async def adapted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    async with start_cluster(
        folder, tiny.ordinary(folder / "model"), shards=2, prefill=2, corpus=tiny.CORPUS
    ) as cluster:
        yield cluster


async def test_the_best_passages_are_cited_injected_and_attended_to(adapted, monkeypatch):
    fetched, fetch = [], Shards.fetch
    monkeypatch.setattr(
        Shards,
        "fetch",
        lambda *a: fetched.append((a[2], set(a[3]))) or fetch(*a),
    )
    best = [hit.number for hit in await search(adapted.api, tiny.CORPUS[27], limit=2)]
    fetched.clear()
    answer = await ask(adapted.api, tiny.CORPUS[27], routing={"top_k": 2}, stopping=SHORT)
    assert [citation.number for citation in answer.citations] == best and best[0] == 27
    assert all(citation.text in answer.transcript for citation in answer.citations)
    assert [entry for entry in fetched if entry[1]] == [(layer, set(best)) for layer in (0, 1, 2)]


async def test_given_selections_and_the_injection_cap_decide_what_is_read(adapted):
    routing = {"selections": {"numbers": [39, 3, 4]}}
    answer = await ask(adapted.api, "q", routing=routing, max_injected_tokens=30, stopping=SHORT)
    assert [citation.number for citation in answer.citations] == [3, 4]
    assert answer.notices == ["only 2 of the 3 best passages fit the prompt"]


async def test_a_bank_of_routing_keys_alone_still_answers(adapted):
    settings = {"pooled_kv": False, "router_layers": [1, 0], "router_heads": 2, "router_head_dim": 24}
    await put(adapted.api, tiny.CORPUS, "keys", **settings)
    answer = await ask(adapted.api, tiny.CORPUS[27], bank="keys", stopping=SHORT)
    assert answer.citations[0].number == 27 and [s.layer for s in answer.rounds[0].selections] == [0, 1]
    with pytest.raises(InvalidArgument, match="no pooled K/V"):
        await generate(adapted.api, text="q", memory={"bank": "keys"})


@pytest.mark.parametrize(
    "settings", [{"router_layers": [4]}, {"router_heads": 9, "router_head_dim": 8}, {"cosine": False}]
)
async def test_an_impossible_router_is_refused_before_anything_is_stored(adapted, settings):
    with pytest.raises(InvalidArgument, match="router"):
        await put(adapted.api, ["a"], "impossible", **settings)
    assert "impossible" not in [bank.name for bank in (await adapted.api.status(api.StatusRequest())).banks]


async def test_the_router_is_kept_with_the_bank_and_loaded_on_demand(tmp_path, monkeypatch):
    checkpoint = tiny.ordinary(tmp_path / "model")
    async with start_cluster(tmp_path, checkpoint) as cluster:
        empty = await ask(cluster.api, "q", stopping=SHORT)
        assert empty.notices == ["the bank 'default' is empty"] and not empty.citations
        assert empty.finish_reason == api.FINISH_REASON_NOTHING_RELEVANT
        await put(cluster.api, tiny.CORPUS)
        before = await search(cluster.api, "comet")
    monkeypatch.setattr(service, "Fitting", None)
    async with start_cluster(tmp_path, checkpoint) as cluster:
        assert (await generate(cluster.api, text="comet", memory={}, stopping=SHORT)).finish_reason
        assert await search(cluster.api, "comet") == before


async def test_far_weaker_passages_are_left_out_unless_the_caller_sets_top_k(adapted):
    hits = await search(adapted.api, tiny.CORPUS[18], limit=3)
    assert hits[2].score < hits[0].score * 0.8
    default, three = [await ask(adapted.api, tiny.CORPUS[18], routing=r, stopping=SHORT) for r in ({}, {"top_k": 3})]
    assert [c.number for c in default.citations] == [hit.number for hit in hits if hit.score >= hits[0].score * 0.8]
    assert [c.number for c in three.citations] == [hit.number for hit in hits]


async def test_an_adapted_model_never_sees_a_gap_in_its_positions(adapted, monkeypatch):
    prompts, read = [], service.read_request
    monkeypatch.setattr(service, "read_request", lambda prompt, *rest: prompts.append(prompt) or read(prompt, *rest))
    await ask(adapted.api, "comet", stopping=SHORT)
    await generate(adapted.api, text="comet", memory={}, stopping=SHORT)
    assert len(prompts) >= 3 and all(prompt.first_position == len(prompt.prefix_ids) for prompt in prompts)
