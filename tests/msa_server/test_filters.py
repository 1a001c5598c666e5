"""Metadata on documents, and filters on what reads them."""

import operator
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msa_core.errors import InvalidArgument, NotFound
from msa_core.proto import api
from msa_server.cli.options.conditions import parse_assignments, parse_conditions
from msa_server.metadata import plain, struct_of
from tests.support import tiny
from tests.support.cluster import ask, generate, hold, put, scores, search, start_cluster

VALUES = [0, 1, 2.5, -3, True, False, "", "1", "a", "a\0", "B", "雾", "\U0001f600", "\uffee"]
LIBRARY = [{}, {"k": None}, {"k": []}, {"k": [1, "a"], "n": {"k": 1}}, {"n": [{"k": "a"}, {"k": 2.5}]}]
LIBRARY += [{"k": value, "n": {"k": VALUES[i - 1]}} for i, value in enumerate(VALUES)]
RANGES = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}

values = st.sampled_from(VALUES)
tests = st.one_of(
    st.tuples(st.sampled_from(["$eq", "$ne"]), values),
    st.tuples(st.sampled_from(list(RANGES)), values.filter(lambda value: not isinstance(value, bool))),
    st.tuples(st.sampled_from(["$in", "$nin"]), st.lists(values, max_size=3)),
    st.tuples(st.just("$exists"), st.booleans()),
)
fields = st.dictionaries(
    st.sampled_from(["k", "n.k", "absent"]), values | st.lists(tests, min_size=1, max_size=2).map(dict), min_size=1
)
filters = st.recursive(
    fields,
    lambda inner: st.one_of(
        st.fixed_dictionaries({"$not": inner}),
        *(st.fixed_dictionaries({kind: st.lists(inner, min_size=1, max_size=3)}) for kind in ("$and", "$or")),
    ),
    max_leaves=4,
)


def held(value, path):
    if isinstance(value, list):
        return [found for item in value for found in held(item, path)]
    if path:
        return held(value.get(path[0]), path[1:]) if isinstance(value, dict) else []
    return [] if value is None else [value]


def passes(found, name, operand):
    def like(other):
        return [v for v in found if all(isinstance(v, kind) == isinstance(other, kind) for kind in (str, bool))]

    if name in RANGES:
        return any(RANGES[name](value, operand) for value in like(operand))
    if name == "$exists":
        return bool(found) == operand
    among = any(wanted in like(wanted) for wanted in (operand if isinstance(operand, list) else [operand]))
    return among == (name in ("$eq", "$in"))


def matches(metadata, filter):
    def clause(key, value):
        if key == "$not":
            return not matches(metadata, value)
        if key in ("$and", "$or"):
            return {"$and": all, "$or": any}[key](matches(metadata, part) for part in value)
        checks = value if isinstance(value, dict) else {"$eq": value}
        return all(passes(held(metadata, key.split(".")), *check) for check in checks.items())

    return all(clause(*item) for item in filter.items())


@pytest.fixture(scope="module")
async def library(stocked):
    await put(stocked.api, [(tiny.CORPUS[i], labels) for i, labels in enumerate(LIBRARY)], "library", passage_tokens=8)
    return await scores(stocked.api, bank="library")


@settings(max_examples=50)
@given(filter=filters)
async def test_a_filter_leaves_exactly_the_matching_documents(stocked, library, filter):
    expected = {key for key in library if matches(LIBRARY[int(key[0])], filter)}
    assert (await scores(stocked.api, bank="library", filter=filter)).keys() == expected


async def test_a_filter_applies_before_top_k_and_to_numbers_that_the_model_invents(stocked):
    case, client = tiny.CASES[0], stocked.api
    await put(client, [(text, {"n": n, "open": n != 26}) for n, text in enumerate(tiny.CORPUS)], "guarded")
    everything = await ask(client, case["question"], bank="guarded", filter={"n": {"$gte": 0}})
    assert everything.transcript == case["transcript"] and plain(everything.citations[0].metadata)["n"] == 26

    answer = await ask(client, case["question"], bank="guarded", filter={"open": True}, stopping={"max_tokens": 80})
    selections = [[hit.number for hit in s.hits] for routed in answer.rounds for s in routed.selections]
    assert all(len(numbers) == 4 and 26 not in numbers for numbers in selections)

    # With nothing to attend to, the model names passages all the same.
    blind = await ask(client, case["question"], bank="guarded", filter={"n": 99}, stopping={"max_tokens": 80})
    assert [n for n in range(40) if f"[{n}]" in blind.transcript] and not blind.citations
    assert not [text for text in tiny.CORPUS if text and text in blind.transcript]

    chosen = {"bank": "guarded", "filter": {"open": True}, "routing": {"selections": {"numbers": [26]}}}
    for call in (ask(client, "q", **chosen), generate(client, text="q", memory=chosen)):
        with pytest.raises(NotFound, match="no passage 26 within the filter"):
            await call
    nothing = await client.search(api.SearchRequest(question="q", bank="guarded", filter={"n": 99}))
    assert not nothing.hits and nothing.notices == ["no document matches the filter"]


async def test_new_metadata_alone_encodes_nothing_and_binds_the_next_request(stocked, encoded):
    async def found(value):
        return [
            (hit.number, plain(hit.metadata)) for hit in await search(stocked.api, "q", bank="re", filter={"v": value})
        ]

    await put(stocked.api, {"a": ("text", {"v": 1})}, "re")
    assert await found(1) == [(0, {"v": 1})]
    assert (await put(stocked.api, {"a": ("text", {"v": 1.0})}, "re")).unchanged == 1
    assert (await put(stocked.api, {"a": ("text", {"v": True})}, "re")).replaced == 1
    assert (await found(1), await found(True), len(encoded)) == ([], [(0, {"v": True})], 1)


async def test_old_text_keeps_its_old_metadata_until_the_replacement_is_visible(tmp_path, catalog, monkeypatch):
    async with start_cluster(tmp_path, catalog=catalog, grpc=False, corpus={"a": ("old", {"open": False})}) as cluster:
        _, gate = hold(monkeypatch, cluster.prefill[0], "encode")
        await put(cluster.api, {"a": ("new", {"open": True})}, background=True)
        assert not await search(cluster.api, "q", filter={"open": True})
        gate.set()
        await put(cluster.api, {})
        assert [hit.text for hit in await search(cluster.api, "q", filter={"open": True})] == ["new"]


async def test_the_longest_keys_and_values_are_stored_and_compared(stocked):
    noise = "".join(chr(0x20000 + i * 7919 % 40000) for i in range(3000))
    key, value = noise[-128:], noise[:500]
    await put(stocked.api, [("exact", {key: value}), ("longer", {key: noise})], "long-values")
    for test, text in ((value, "exact"), ({"$gt": value}, "longer")):
        assert [hit.text for hit in await search(stocked.api, "q", bank="long-values", filter={key: test})] == [text]


def nested(depth):
    return {"$not": nested(depth - 1)} if depth else {"a": 1}


@pytest.mark.parametrize(
    ("filter", "cause"),
    [
        ({"a": {"$like": "x"}}, "isn't one of"),
        ({"a": {"b": 1}}, "written a.b"),
        ({"$xor": []}, "where a key"),
        ({"$or": []}, "one or more"),
        ({"$and": [1]}, "must be an object"),
        ({"a": {}}, "tests nothing"),
        ({"a": [1]}, "takes one value"),
        ({"a": {"$in": 1}}, "takes a list"),
        ({"a": None}, "can't compare"),
        ({"a": {"$gt": True}}, "can't compare"),
        ({"a": {"$exists": 1}}, "true or false"),
        ({"a": float("nan")}, "nan"),
        ({"a": "x" * 501}, "limit is 500"),
        ({str(i): 1 for i in range(129)}, "filter's tests"),
        (nested(17), "nested more than 16"),
    ],
)
async def test_a_bad_filter_names_its_fault(loaded, filter, cause):
    with pytest.raises(InvalidArgument, match=cause):
        await search(loaded.api, "q", filter=filter)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [({"k" * 129: 1}, "limit is 128"), ({"k": "x" * 70_000}, "bytes of the metadata"), ({"k": [0] * 1025}, "values")],
)
async def test_oversized_metadata_is_refused(loaded, metadata, cause):
    with pytest.raises(InvalidArgument, match=cause):
        await put(loaded.api, [("text", metadata)], "oversized")


def test_typed_values_keep_their_meaning():
    assigned = parse_assignments(["year=2024", "zip=01234", 'code="7"', "ok=TRUE", "tag=a", "tag=b=c", "e=1e999"])
    assert assigned == {"year": 2024, "zip": "01234", "code": "7", "ok": True, "tag": ["a", "b=c"], "e": "1e999"}
    odd = {"id": 2**60 + 1, "day": date(2024, 5, 1), "gap": float("nan")}
    assert plain(struct_of(odd)) == {"id": str(2**60 + 1), "day": "2024-05-01", "gap": None}
    assert plain(parse_conditions(["year >= 2020", "team!=a b", '{"x": {"$in": [1]}}'])) == {
        "$and": [{"year": {"$gte": 2020}}, {"team": {"$ne": "a b"}}, {"x": {"$in": [1]}}]
    }
