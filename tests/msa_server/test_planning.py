"""`msa plan`."""

import json

import pytest

from msa_core.checkpoint.config import DecoderConfig
from msa_core.checkpoint.folder import read_architecture
from msa_core.errors import InvalidArgument
from msa_server.cli.app import build
from tests.support import tiny
from tests.support.cluster import put, start_cluster


@pytest.fixture
def plan(capsys):
    def run(*flags):
        build().main(["plan", *map(str, flags)], standalone_mode=False)
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else printed

    return run


def test_msa_4b_at_100m_tokens_is_near_the_papers_figures(plan):
    result = plan("--tokens=100M", "--json")
    assert result["routing_key_bytes"] == pytest.approx(56e9, rel=0.03)
    assert result["bank_bytes"] == pytest.approx(169e9, rel=0.03)
    assert 8e9 < result["weight_bytes"] < 9e9
    assert "57.6 GB" in plan("--tokens", "1e8")


@pytest.mark.parametrize(("device", "host", "shards"), [(80, 128, 1), (24, 128, 3), (80, 32, 4), (0, 64, 5)])
def test_every_node_fits_its_machine_and_the_shards_hold_the_bank(plan, device, host, shards):
    machine = (f"--device-memory={device}GB", f"--host-memory={host}G")
    result = plan("--tokens=100M", *machine, "--replicas=2", "--concurrency=200", "--json")
    memory, _, decode, _ = roles = result["roles"]
    assert (result["shards"], memory["nodes"]) == (shards, 2 * shards) and decode["nodes"] > 2
    assert all(role["device_bytes"] <= device * 0.9e9 and role["host_bytes"] <= host * 1e9 for role in roles)
    assert memory["disk_bytes"] * shards > result["bank_bytes"]


@pytest.mark.parametrize("adapted", [False, True])
async def test_it_matches_what_a_real_bank_holds(plan, adapted, tmp_path):
    checkpoint = tiny.ordinary(tmp_path / "model") if adapted else tiny.checkpoint()
    texts = [" ".join(tiny.CORPUS[: 10 + count]) for count in range(30)]
    async with start_cluster(tmp_path, checkpoint, grpc=False) as cluster:
        await put(cluster.api, texts)
        tokens = sum(len(cluster.gateway.context.tokenizer.ids(text)) for text in texts)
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
        ("--device-memory=8GB", "too little device memory"),
        ("--host-memory=1GB", "too little host memory"),
        ("--dtype=int4", "int4"),
    ],
)
def test_what_cannot_be_planned_is_named(plan, flag, named):
    with pytest.raises(InvalidArgument, match=named):
        plan("--tokens=1M", flag)
