"""Reranking, the second round and declining, with a pretrained model."""

import pytest

from msa_core.errors import InvalidArgument, Unavailable
from msa_core.proto import api, node
from msa_server.gateway.answering.adapted import default_relevance
from msa_server.gateway.nodes.wire import rerank_message
from msa_server.gateway.text.words import sentences_of, words_of
from msa_server.prose import prose
from tests.support.cluster import ask, put, search, start_cluster

NOTES = {
    "film": "Harbour Lights is a 1987 film about two smugglers. It was directed by Oriel Vance.",
    "vance": "Oriel Vance was born in Kelmouth, and studied painting before she turned to the cinema.",
    **{name: f"{name} is the town in which the river rises." for name in ("Aske", "Brill", "Corve")},
    "north": "The north gate key is kept by Ines. The south shed holds the mower.",
    "south": "The south gate key is kept by Marta. The north shed holds the mower.",
    "ru ключ": "Ключ от подвала хранится у Марины на кухне.",
    "ru вода": "Горячую воду отключают каждый год в середине июля.",
    "zh 钥匙": "地下室的钥匙放在厨房的抽屉里。",
    "zh 热水": "每年七月中旬会停止供应热水。",
    "blank": "... !",
} | {f"prose {index}": text for index, text in enumerate(prose().strip().split("\n\n"))}
BRIDGE = "In which town was the director of Harbour Lights born?"
STRANGER = "Which enzyme digests lactose in mammals?"
SHORT = {"max_tokens": 2}


@pytest.fixture(scope="module")
async def cluster(smol, tmp_path_factory):
    async with start_cluster(tmp_path_factory.mktemp("retrieval"), smol, shards=2, prefill=2, corpus=NOTES) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("question", "id"),
    [
        ("Who keeps the north gate key?", "north"),
        ("WHO KEEPS THE SOUTH GATE KEY?", "south"),
        ("Где хранятся ключи от подвала?", "ru ключ"),
        ("Когда отключают горячую воду?", "ru вода"),
        ("地下室的钥匙在哪里？", "zh 钥匙"),
        ("什么时候停止供应热水？", "zh 热水"),
    ],
)
async def test_word_order_counts_and_case_and_script_do_not(cluster, question, id):
    assert (await ask(cluster.api, question, stopping=SHORT)).citations[0].id == id


async def test_a_second_round_finds_the_passage_that_the_best_one_names(cluster):
    one, two = [[hit.id for hit in await search(cluster.api, BRIDGE, max_rounds=rounds)] for rounds in (1, 2)]
    assert two[:2] == ["film", "vance"] and one[0] == "film" and "vance" not in one[:4]
    answer = await ask(cluster.api, BRIDGE, routing={"top_k": 2}, stopping=SHORT, explain=True)
    assert [citation.id for citation in answer.citations] == two[:2]
    assert [len(routed.selections) for routed in answer.rounds] == [4, 1]
    assert all(routed.timings.routing_seconds for routed in answer.rounds)


async def test_the_routers_own_ranking_is_reported_and_a_limit_only_cuts_the_list(cluster):
    response = await cluster.api.search(api.SearchRequest(question=BRIDGE, explain=True, limit=200))
    alone = await search(cluster.api, BRIDGE, limit=200, routing={"rerank": False})
    assert [hit.id for hit in response.router_hits] == [hit.id for hit in alone] != [hit.id for hit in response.hits]
    assert [hit.id for hit in await search(cluster.api, BRIDGE, limit=3)] == [hit.id for hit in response.hits[:3]]
    assert [hit.score for hit in response.hits] == sorted((hit.score for hit in response.hits), reverse=True)


async def test_the_best_sentence_is_repeated_within_the_budget_and_the_citation_stays_whole(cluster):
    async def repeats(**fields):
        answer = await ask(cluster.api, "Who keeps the north gate key?", stopping=SHORT, **fields)
        assert answer.citations[0].text == NOTES["north"]
        return answer.transcript.count("The north gate key is kept by Ines."), answer.usage.injected_tokens

    plain, tokens = await repeats(routing={"top_k": 1, "highlight": False})
    again, more = await repeats(routing={"top_k": 1})
    assert (plain, again) == (1, 2) and more > tokens
    assert await repeats(routing={"top_k": 1}, max_injected_tokens=more - 1) == (1, tokens)
    assert await repeats(routing={"selections": {"numbers": [list(NOTES).index("north")]}}) == (1, tokens)
    with pytest.raises(InvalidArgument, match="highlight"):
        await repeats(routing={"highlight": True, "rerank": False})


@pytest.mark.parametrize(
    "sentences",
    [
        ["It is e.g. no. 7, in a\nwrapped line.", " Is it?", " Да."],
        ["甲。", "乙？", "丙"],
        ["# A", "\n\nB", "\n- c", "\n- d"],
    ],
)
def test_sentences_end_at_their_marks_and_not_at_a_wrapped_line(sentences):
    assert sentences_of("".join(sentences)) == [sentence.strip() for sentence in sentences]


async def test_neither_round_leaves_the_filter(cluster):
    await put(cluster.api, {id: (NOTES[id], {"open": id != "vance"}) for id in list(NOTES)[:5]}, "filtered")
    response = await cluster.api.search(
        api.SearchRequest(question=BRIDGE, bank="filtered", filter={"open": True}, explain=True)
    )
    assert len(response.rounds) == 2 and len(response.hits) == 4 and "vance" not in str(response)


@pytest.mark.parametrize("question", [STRANGER, "?", "Сколько стоит билет в театр?"])
async def test_with_nothing_relevant_it_says_so_and_the_model_is_not_asked(cluster, question):
    answer = await ask(cluster.api, question, explain=True)
    assert answer.finish_reason == api.FINISH_REASON_NOTHING_RELEVANT and "nothing" in answer.text
    assert answer.rounds and not answer.citations and not answer.usage.prompt_tokens


@pytest.mark.parametrize(
    "fields", [{"routing": {"min_relevance": 0}}, {"routing": {"top_k": 1}}, {"stopping": SHORT | {"ignore_eos": True}}]
)
async def test_a_caller_can_insist_on_an_answer(cluster, fields):
    assert (await ask(cluster.api, STRANGER, **{"stopping": SHORT} | fields)).usage.completion_tokens


@pytest.mark.parametrize(
    "routing", [{"min_relevance": 2}, {"min_relevance": float("nan")}, {"min_relevance": 0.5, "rerank": False}]
)
async def test_an_impossible_relevance_is_refused(cluster, routing):
    with pytest.raises(InvalidArgument, match="min_relevance"):
        await ask(cluster.api, "q", routing=routing)


async def test_reranking_moves_to_another_node(cluster, monkeypatch):
    def failing_once(call):
        def rerank(request):
            if not failures:
                failures.append(request)
                raise Unavailable("down")
            return call(request)

        return rerank

    expected, failures = [hit.id for hit in await search(cluster.api, BRIDGE)], []
    for prefill in cluster.prefill:
        monkeypatch.setattr(prefill._reranker, "rerank", failing_once(prefill._reranker.rerank))
    assert [hit.id for hit in await search(cluster.api, BRIDGE)] == expected and failures


@pytest.mark.parametrize(
    "damage", [{"word_lengths": [1]}, {"word_token_ids": [-1]}, {"questions": [{"indices": [9]}]}, {"read": 1}]
)
async def test_a_node_refuses_a_malformed_reranking(cluster, damage):
    words = cluster.gateway.model.templates.lexicon.index(["a"], ["a b"])
    request = rerank_message(cluster.gateway.cluster.fingerprint, words, None)
    await cluster.prefill[0].rerank(request)
    request.MergeFrom(node.RerankRequest(**damage))
    with pytest.raises(InvalidArgument):
        await cluster.prefill[0].rerank(request)


def test_words_keep_their_marks_and_unspaced_scripts_go_by_character():
    assert words_of("Cafe\u0301_no.7 हिन्दी ＡＢ東京") == ["Café", "no", "7", "हिन्दी", "AB", "東", "京"]


def test_a_larger_bank_must_have_more_of_a_question():
    least = [default_relevance(passages) for passages in (0, 1, 20, 100, 10**3, 10**9)]
    assert least == sorted(least) and (least[0], least[-1]) == (0.1, 0.25) and len(set(least)) == 4
