"""Finding by meaning, the second round, declining, checking and summaries, with the default encoders."""

import asyncio
import json

import pytest

from msa_core.errors import InvalidArgument, Unavailable
from msa_core.proto import api
from msa_server.gateway.answering import adapted, summary
from msa_server.gateway.answering.run import Run
from msa_server.prose import prose
from tests.support.cluster import ask, put, search, start_cluster
from tests.support.command import msa, msa_json
from tests.support.web import http_client, serving_http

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
    "boiler": "The boiler was last serviced by Marta Quill on 3 May.",
    "wifi": "The guest wifi password is plum-otter-42.",
    "bins": "Glass is collected on Thursdays, and paper on Mondays.",
    "blank": "... !",
} | {f"prose {index}": text for index, text in enumerate(prose().strip().split("\n\n"))}
BRIDGE = "In which town was the director of Harbour Lights born?"
STRANGER = "Which enzyme digests lactose in mammals?"
SHORT = {"max_tokens": 2}


@pytest.fixture(scope="module")
async def cluster(smol, tmp_path_factory):
    async with start_cluster(tmp_path_factory.mktemp("retrieval"), smol, shards=2, corpus=NOTES) as cluster:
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
        ("Who last did maintenance on the boiler?", "boiler"),
        ("An welchem Tag wird Altglas abgeholt?", "bins"),
        ("Какой пароль у гостевой сети?", "wifi"),
    ],
)
async def test_meaning_and_word_order_count_and_case_and_language_do_not(cluster, question, id):
    assert (await ask(cluster.api, question, stopping=SHORT)).citations[0].id == id


async def test_a_second_round_finds_the_passage_that_the_best_one_names(cluster):
    one, two = [await search(cluster.api, BRIDGE, max_rounds=rounds) for rounds in (1, 2)]
    assert [hit.id for hit in two[:2]] == ["film", "vance"] and two[1].score > one[1].score
    answer = await ask(cluster.api, BRIDGE, stopping=SHORT, explain=True)
    assert [citation.id for citation in answer.citations] == ["film", "vance"]
    assert [len(routed.selections) for routed in answer.rounds] == [1, 1]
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
    given = {"selections": {"numbers": [list(NOTES).index("north")]}}
    assert await repeats(routing=given) == (1, tokens)
    assert await repeats(routing=given | {"highlight": True}) == (2, more)
    with pytest.raises(InvalidArgument, match="highlight"):
        await repeats(routing={"highlight": True, "rerank": False})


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


@pytest.mark.parametrize("call", ["query", "rerank"])
async def test_a_search_is_tried_again_if_a_node_fails(cluster, monkeypatch, call):
    encoders = cluster.prefill[0]._encoders
    working, failures = getattr(encoders, call), []

    def failing_once(*arguments):
        if not failures:
            failures.append(arguments)
            raise Unavailable("down")
        return working(*arguments)

    expected = [hit.id for hit in await search(cluster.api, BRIDGE)]
    monkeypatch.setattr(encoders, call, failing_once)
    assert [hit.id for hit in await search(cluster.api, BRIDGE)] == expected and failures


async def test_far_weaker_passages_are_left_out_unless_the_caller_sets_top_k(cluster):
    question = "Who keeps the north gate key?"
    hits = await search(cluster.api, question, limit=3)
    rivals = [hit.id for hit in hits if hit.score >= hits[0].score - adapted.RIVAL_LOGITS]
    default, three = [await ask(cluster.api, question, routing=r, stopping=SHORT) for r in ({}, {"top_k": 3})]
    assert [c.id for c in default.citations] == rivals != [c.id for c in three.citations] == [hit.id for hit in hits]


@pytest.mark.parametrize(
    ("line", "question"),
    [
        ("Locker {} holds code {}.", "What code does locker {} hold?"),
        ("Order {} weighs {} kg.", "How heavy is order {}?"),
    ],
)
async def test_one_line_among_hundreds_alike_is_found_and_one_that_is_missing_is_declined(cluster, line, question):
    bank = line.split()[0]
    await put(cluster.api, {n: line.format(n, 1000 + n * 37 % 8999) for n in range(100, 400)}, bank)
    answer = await ask(cluster.api, question.format(212), bank=bank, stopping=SHORT)
    assert answer.citations[0].id == "212" and answer.relevance > 0.5
    missing = await ask(cluster.api, question.format(777), bank=bank, stopping=SHORT)
    assert missing.finish_reason == api.FINISH_REASON_NOTHING_RELEVANT


async def test_a_turn_of_a_dialogue_is_found_by_the_one_that_it_replies_to(cluster):
    turns = [
        *("Ann: Good to see you again.", "Bo: You too, it has been ages.", "Ann: Work has kept me busy."),
        *("Bo: Mine too, sadly.", "Ann: Where did you go on holiday, Bo?", "Bo: Portugal, for two weeks."),
        *("Ann: My sister moved to Spain.", "Bo: That sounds lovely.", "Ann: It is.", "Bo: I must run now."),
    ]
    await put(cluster.api, turns, "chat")
    assert (await search(cluster.api, "Which country did Bo spend his vacation in?", bank="chat"))[0].id == "5"


@pytest.mark.parametrize(
    ("message", "reply"), [("Hi there!", "Hello"), ("thanks a lot", "welcome"), ("Привет", "Здрав")]
)
async def test_a_greeting_gets_a_greeting(cluster, message, reply):
    answer = await ask(cluster.api, message, explain=True)
    assert reply in answer.text and answer.finish_reason == api.FINISH_REASON_STOP and not answer.citations


async def test_each_claim_of_an_answer_names_the_sentence_that_supports_it(cluster):
    questions = {"Who serviced the boiler?": "Marta Quill", "Who directed Harbour Lights?": "Oriel Vance"}
    answers = await asyncio.gather(
        *(ask(cluster.api, q, stopping={"max_tokens": 20, "stop": ["."]}) for q in questions)
    )
    for answer, name in zip(answers, questions.values(), strict=True):
        [claim] = answer.claims
        assert name in claim.text == answer.text[claim.span.start : claim.span.end] and not answer.unsupported
        document = NOTES[answer.citations[0].id]
        assert all(document[each.span.start : each.span.end] == each.text for each in claim.sources)
        assert any(name in each.text for each in claim.sources)


async def test_an_invented_name_is_marked_in_every_interface(cluster):
    question, invented = "Who serviced the boiler?", "Zorblat Krell"
    request = api.AskRequest(question=question, decoding={"regex": invented})
    events = [event async for event in cluster.api.ask(request)]
    claim, notice, answer = events[-3].claim, events[-2].notice, events[-1].answer
    assert claim.unsupported == answer.unsupported == answer.choices[0].unsupported == [invented]
    assert not claim.sources and "unsupported" in notice

    printed = await asyncio.to_thread(msa, "ask", "--server", cluster.address, "--regex", invented, question)
    assert f"Unsupported: {invented}" in printed.stdout
    [line] = await asyncio.to_thread(msa_json, "ask", "--server", cluster.address, "--regex", invented, question)
    assert line["unsupported"] == line["claims"][0]["unsupported"] == [invented]

    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": invented}}}
    chat = {"model": "default", "messages": [{"role": "user", "content": question}], "response_format": schema}
    async with serving_http(cluster.gateway) as server, http_client(server) as http:
        for path, body in (
            ("/v1/chat/completions", chat),
            ("/v1/banks/default/ask", {"question": question, "regex": invented}),
        ):
            assert (await http.post(path, json=body)).json()["unsupported"] == [invented]
            streamed = (await http.post(path, json=body | {"stream": True})).text
            data = [json.loads(line[6:]) for line in streamed.splitlines() if line.startswith("data: {")]
            assert data[-1]["unsupported"] == [invented]


async def test_a_summary_reads_the_whole_document_in_parts(cluster, monkeypatch):
    monkeypatch.setattr(summary, "_PART_TOKENS", 128)
    read, aside = [], Run.aside
    decode = cluster.gateway.models.current.model.tokenizer.decode
    monkeypatch.setattr(Run, "aside", lambda *a: read.append(decode(a[1].token_ids)) or aside(*a))
    paragraphs = [f"Room {n} of the inn has {n % 3 + 1} beds and looks on to the harbour." for n in range(20)]
    await put(cluster.api, {"inn.txt": "\n\n".join(paragraphs)}, "one", passage_tokens=64)
    answer = await ask(cluster.api, "Summarise this document.", bank="one", stopping=SHORT, explain=True)
    assert len(read) > 1 and all(any(paragraph in part for part in read) for paragraph in paragraphs)
    assert "".join(citation.text for citation in answer.citations) == "\n\n".join(paragraphs)
    assert answer.text and "parts" in answer.notices[0]


@pytest.mark.parametrize(
    ("message", "fields", "cited"),
    [
        ("Summarize wifi", {}, ["wifi"]),
        ("Give me a summary of the document about smugglers", {}, ["film"]),
        ("Summarise it", {"history": [{"role": "ROLE_USER", "text": "Who serviced the boiler?"}]}, ["boiler"]),
        ("Summarise this document", {}, []),
        ("Summarize wifi", {"filter": {"open": True}}, []),
    ],
)
async def test_a_summary_is_of_the_document_that_is_meant(cluster, message, fields, cited):
    answer = await ask(cluster.api, message, stopping=SHORT, **fields)
    assert [citation.id for citation in answer.citations] == cited


async def test_eval_reports_declining_and_leaves_no_bank_behind(cluster, tmp_path):
    await put(cluster.api, {id: NOTES[id] for id in ("boiler", "wifi", "bins")}, "few")
    own, other = tmp_path / "own.json", tmp_path / "other.json"
    own.write_text(json.dumps([{"question": "Who serviced the boiler?", "answers": ["Quill"], "relevant": ["boiler"]}]))
    other.write_text(json.dumps([{"question": STRANGER}]))
    flags = ("--bank=few", "--questions", own, "--declining", "--other-questions", other, "--max-tokens=16")
    [result] = await asyncio.to_thread(msa_json, "eval", "--server", cluster.address, *flags)
    assert list(result["declining"].values()) == [1, 1, 0]
    assert not [bank for bank in (await cluster.api.list_banks(api.ListBanksRequest())).banks if "eval" in bank.name]
