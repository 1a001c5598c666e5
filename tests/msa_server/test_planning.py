"""`msa plan`."""

import json
import re
from pathlib import Path

import pytest
import yaml

from msa_core.checkpoint.config import DecoderConfig
from msa_core.checkpoint.folder import read_architecture
from msa_core.errors import InvalidArgument, Mismatch
from msa_server.cli.app import build
from msa_server.planning import find_architecture
from msa_server.prose import prose
from msa_server.speeds import Speeds, shape_of
from tests.support import tiny
from tests.support.cluster import put, start_cluster


@pytest.fixture
def plan(capsys):
    def run(*flags):
        build().main(["plan", *map(str, flags)], standalone_mode=False)
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else printed

    return run


@pytest.mark.parametrize("documents", [(), ("--documents=962k",), ("--document-tokens=104",)])
def test_the_papers_100m_bank_has_its_real_chunk_count(plan, documents):
    result = plan("--tokens=100M", *documents, "--json")
    assert result["chunks"] == pytest.approx(2.04e6, rel=0.01)
    assert result["routing_key_bytes"] == pytest.approx(75e9, rel=0.01)
    assert 8e9 < result["weight_bytes"] < 9e9


def test_long_documents_come_near_the_papers_figures_for_whole_chunks(plan):
    flags = ("--tokens", "1e8", "--document-tokens=100000", "--passage-tokens=0")
    result = plan(*flags, "--json")
    assert result["routing_key_bytes"] == pytest.approx(56e9, rel=0.03)
    assert result["bank_bytes"] == pytest.approx(169e9, rel=0.03)
    assert "57.6 GB" in plan(*flags)


def test_the_charts_100m_values_hold_what_is_planned(plan):
    values = yaml.safe_load((Path(__file__).parents[2] / "deploy/values/msa-4b-100m.yaml").read_text())
    result = plan("--tokens=100M", "--json")
    assert values["memory"]["shards"] == result["shards"]
    assert int(values["memory"]["size"].removesuffix("Gi")) << 30 >= result["roles"][0]["disk_bytes"]
    for role in result["roles"]:
        own = values[role["role"]]
        assert int(own["resources"]["requests"]["memory"].removesuffix("Gi")) << 30 >= role["host_bytes"]
        assert own.get("tensorParallel", 1) == role["tp"]


def test_a_model_larger_than_one_device_spans_the_fewest_that_hold_it(plan):
    _, prefill, decode, _ = plan("--tokens=1M", "--device-memory=8GB", "--json")["roles"]
    assert prefill["tp"] == decode["tp"] == 2
    assert 4.9e9 < prefill["device_bytes"] == decode["device_bytes"] <= 0.9 * 8e9
    _, prefill, wider, _ = plan("--tokens=1M", "--device-memory=8GB", "--decode-tp=4", "--json")["roles"]
    assert (prefill["tp"], wider["tp"]) == (2, 4) and wider["nodes"] < decode["nodes"] / 2
    assert max(prefill["device_bytes"], wider["device_bytes"]) <= 0.9 * 8e9
    assert "--prefill-tp 2 --decode-tp 2" in plan("--tokens=1M", "--device-memory=8GB")


@pytest.mark.parametrize(
    ("device", "host", "shards"), [(141, 256, 1), (80, 256, 2), (24, 128, 4), (80, 32, 5), (0, 64, 6)]
)
def test_every_node_fits_its_machine_and_the_shards_hold_the_bank(plan, device, host, shards):
    machine = (f"--device-memory={device}GB", f"--host-memory={host}G")
    result = plan("--tokens=100M", *machine, "--replicas=2", "--concurrency=400", "--json")
    memory, _, decode, _ = roles = result["roles"]
    assert (result["shards"], memory["nodes"]) == (shards, 2 * shards) and decode["nodes"] > 2
    assert all(role["device_bytes"] <= device * 0.9e9 and role["host_bytes"] <= host * 1e9 for role in roles)
    assert memory["disk_bytes"] * shards > result["bank_bytes"]


@pytest.mark.parametrize("adapted", [False, True])
async def test_it_matches_what_a_real_bank_holds(plan, adapted, tmp_path, request):
    checkpoint = request.getfixturevalue("smol") if adapted else tiny.checkpoint()
    texts = [" ".join(tiny.CORPUS[: 10 + count]) for count in range(30)]
    if adapted:
        texts = [prose()[100 * count :][:1000] for count in range(30)]
    async with start_cluster(tmp_path, checkpoint, grpc=False) as cluster:
        await put(cluster.api, texts)
        tokens = sum(len(cluster.gateway.models.current.model.tokenizer.ids(text)) for text in texts)
    flags = (f"--model={checkpoint.folder}", f"--tokens={tokens}", f"--document-tokens={tokens // 30}", "--json")
    result, stored = (
        plan(*flags),
        sum(file.stat().st_size for file in (tmp_path / "memory").rglob("*") if file.is_file()),
    )
    assert result["bank_bytes"] == pytest.approx(stored, rel=0.1)
    assert adapted or result["weight_bytes"] == pytest.approx(checkpoint.weight_files[0].stat().st_size, rel=0.02)


def test_a_hub_models_shape_comes_from_its_config(smol):
    assert DecoderConfig.of(read_architecture(smol.name)).parameters == pytest.approx(134.5e6, rel=0.001)


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--tokens=lots", "500k or 100M"),
        ("--tokens=0", "1 or more"),
        ("--device-memory=8 parsecs", "24GB"),
        ("--device-memory=2GB", "too little device memory"),
        ("--device-memory=8GB --prefill-tp=1", "too little device memory"),
        ("--decode-tp=33", "32 attention heads"),
        ("--device-memory=0 --decode-tp=2", "share its memory"),
        ("--documents=2M", "between 1 and --tokens"),
        ("--documents=1k --document-tokens=9", "either"),
        ("--host-memory=1GB", "too little host memory"),
        ("--dtype=int4", "int4"),
    ],
)
def test_what_cannot_be_planned_is_named(plan, flag, named):
    with pytest.raises(InvalidArgument, match=named):
        plan("--tokens=1M", *re.split(" (?=--)", flag))


def test_it_estimates_from_measured_speeds_and_only_from_those_of_its_model_and_device(plan, tmp_path):
    shape = shape_of(find_architecture("EverMind-AI/MSA-4B", None))
    rates = {"encode": 50_000, "prefill": 38_400, "decode": 5120, "search_seconds": 0, "scan": 1e9}
    rates |= {"decode_batch": 64, "decode_alone": 100}
    (path := tmp_path / "speeds.json").write_text(Speeds(model="m", shape=shape, device="H", **rates).model_dump_json())
    flags = ("--tokens=100M", "--replicas=2")
    assert plan(*flags, "--json")["estimate"] is None and "first run `msa doctor`" in plan(*flags)

    result = plan(*flags, "--speeds", path, "--json")
    scans = 2 * result["shards"] * 1e9 / (18 * result["chunks"])
    assert result["estimate"] == {
        "device": "H",
        "encode_seconds": 1000,
        "requests_per_second": 20,
        "by_role": pytest.approx({"memory": scans, "prefill": 20, "decode": 40}),
        "ttft_seconds": None,
        "tpot_seconds": None,
    }
    assert "16.7 minutes, and it serves about 2.5 requests a second. The decode" in plan(
        *flags, "--speeds", path, "--answer-tokens=4096"
    )
    for other, cause in ((["--device-memory=0"], "measured on H"), (["--model", tiny.MODEL], "the speeds of m")):
        with pytest.raises(Mismatch, match=cause):
            plan(*flags, "--speeds", path, *other)
    path.write_text('{"ok": true}')
    with pytest.raises(InvalidArgument, match="doesn't hold speeds"):
        plan(*flags, "--speeds", path)


def test_a_rate_and_its_objectives_get_the_nodes_that_meet_them(plan, tmp_path):
    shape = shape_of(find_architecture("EverMind-AI/MSA-4B", None))
    rates = {"encode": 1, "prefill": 38_400, "decode": 5120, "decode_batch": 64, "decode_alone": 100}
    speeds = Speeds(model="m", shape=shape, device="H", search_seconds=0, scan=1e9, **rates)
    (path := tmp_path / "speeds.json").write_text(speeds.model_dump_json())

    def planned(*flags):
        result = plan("--tokens=10M", "--speeds", path, "--json", "--request-rate=100", *flags)
        return {role["role"]: role["nodes"] for role in result["roles"]}, result["estimate"]

    loose, expected = planned()
    assert expected["requests_per_second"] >= 100 / 0.8 and loose["prefill"] == 13
    tight, expected = planned("--ttft=200", "--tpot=11")
    assert expected["ttft_seconds"] <= 0.2 and expected["tpot_seconds"] <= 0.011
    assert tight["prefill"] > loose["prefill"] and tight["decode"] > loose["decode"]
    for flag in ("--ttft=50", "--tpot=9"):
        with pytest.raises(InvalidArgument, match="no number of nodes meets"):
            planned(flag)
