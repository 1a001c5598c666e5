"""`msa doctor`: it passes on a sound machine, and each check fails when what it checks is broken."""

import json
from dataclasses import replace

import psutil
import pytest
import torch

from msa_core.attention.triton import TritonAttention
from msa_core.checkpoint.config import DecoderConfig
from msa_core.kernels import operators, ops
from msa_core.kernels.library import Kernels, kernels
from msa_server.doctor import routing
from msa_server.doctor.check import Failure
from msa_server.doctor.collective import check_collective
from msa_server.doctor.cpu_kernels import check_cpu_kernels
from msa_server.doctor.gpu_kernels import check_gpu_kernels
from msa_server.doctor.graph import check_graph
from msa_server.doctor.memory import check_memory
from tests.support import tiny
from tests.support.cards import install_nvidia_smi
from tests.support.command import msa
from tests.support.shapes import ODD

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


def doctor(*arguments, **environment):
    """The checks by name. The exit status and `ok` must agree with them."""
    result = msa("doctor", "--json", *arguments, check=False, HF_HUB_OFFLINE="1", **environment)
    report = json.loads(result.stdout)
    assert set(report) == {"ok", "checks"}
    assert all(set(check) == {"name", "ok", "detail"} and check["detail"] for check in report["checks"])
    assert report["ok"] == all(check["ok"] for check in report["checks"]) == (result.returncode == 0)
    return {check["name"]: check for check in report["checks"]}


def failures(checks):
    return {name: check["detail"] for name, check in checks.items() if not check["ok"]}


def test_a_sound_cpu_passes_and_keeps_only_its_speeds_for_planning(tmp_path):
    checks = doctor("--model", tiny.MODEL, MSA_CACHE_DIR=str(tmp_path))
    assert not failures(checks)
    assert {"driver", "model", "memory", "kernel: routing", "question"} <= set(checks)
    assert not (tmp_path / "banks").exists()

    flags = ("--model", tiny.MODEL, "--tokens=1M", "--device-memory=0", "--json")
    [saved] = (tmp_path / "speeds").iterdir()
    estimate = json.loads(msa("plan", *flags, MSA_CACHE_DIR=str(tmp_path)).stdout)["estimate"]
    assert str(saved) in checks["speed"]["detail"]
    assert estimate["encode_seconds"] == pytest.approx(1e6 / json.loads(saved.read_text())["encode"])


def test_an_ordinary_model_passes_in_words_for_people(tmp_path):
    lines = msa("doctor", "--model", tiny.ordinary(tmp_path / "model").folder).stdout.splitlines()
    assert all(line.startswith("ok ") for line in lines)
    assert [line.split()[1] for line in lines[-2:]] == ["question", "speed"]


@pytest.mark.gpu
def test_a_sound_gpu_passes():
    checks = doctor("--model", tiny.MODEL, "--device", "cuda:0", PYTHONUNBUFFERED="1")
    assert not failures(checks)
    assert {"kernel: decode attention, int8 KV", "graph", "question"} <= set(checks)


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a CPU build of torch")
def test_an_idle_card_and_a_missing_model_fail_with_remedies_and_stop_no_other_check(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, "NVIDIA H100, 580.65.06")
    checks = doctor("--model", tmp_path / "absent", "--device", "auto")
    assert set(failures(checks)) == {"driver", "model"}
    assert "NVIDIA H100" in checks["driver"]["detail"] and "--device cpu" in checks["driver"]["detail"]
    assert "no model folder" in checks["model"]["detail"] and "--model" in checks["model"]["detail"]
    assert checks["kernel: routing"]["ok"]


def test_damaged_weights_fail_the_question(tmp_path):
    [weights] = tiny.variant(tmp_path / "model").weight_files
    weights.write_bytes(weights.read_bytes()[:-100])
    failed = failures(doctor("--model", weights.parent))
    assert set(failed) == {"question"} and weights.name in failed["question"]


def test_weights_that_do_not_fit_are_named():
    config = replace(DecoderConfig.of(tiny.checkpoint()), mlp_size=10**11)
    with pytest.raises(Failure, match=r"GB free, and the weights take .* smaller model"):
        check_memory(config, CPU)


def test_every_build_of_the_cpu_kernels_passes(build):
    checks = list(check_cpu_kernels())
    assert [check for check in checks if not check.ok] == []
    assert len(checks) == (5 if build else 1)


@pytest.mark.skipif(not kernels(), reason="needs the CPU kernels")
@pytest.mark.parametrize(
    ("function", "output", "failing"),
    [
        ("attend", -1, {"kernel: attention", "kernel: attention, int8 KV"}),
        ("linear", -1, {"kernel: int8 product", "kernel: int4 product"}),
        ("step", 2, {"kernel: int8 decode step"}),
    ],
)
def test_a_wrong_cpu_kernel_fails_its_own_check(function, output, failing, monkeypatch):
    call = Kernels.__call__

    def faulty(library, name, *arguments):
        call(library, name, *arguments)
        if name == function:
            arguments[output].view(-1)[-1] += 0.01

    monkeypatch.setattr(Kernels, "__call__", faulty)
    failed = [check for check in check_cpu_kernels() if not check.ok]
    assert {check.name for check in failed} == failing
    assert all("MSA_KERNELS=none" in check.detail for check in failed)


def test_a_scan_that_misses_a_passage_fails(monkeypatch):
    route = routing.route

    def without_the_best(passages, queries, top_k, *rest):
        return [hits[1:] for hits in route(passages, queries, top_k + 1, *rest)]

    monkeypatch.setattr(routing, "route", without_the_best)
    with pytest.raises(AssertionError, match="not close"):
        routing.check_routing(ODD, torch.float32, True, CPU)


@pytest.mark.gpu
def test_a_wrong_gpu_kernel_fails_its_own_check(monkeypatch):
    silu_mul = operators.silu_mul
    monkeypatch.setattr(operators, "silu_mul", lambda gate_up: silu_mul(gate_up) * 1.02)
    failed = [check.name for check in check_gpu_kernels(ODD, torch.float16, CUDA) if not check.ok]
    assert failed == ["kernel: gated SiLU"]


def test_a_gpu_without_triton_fails_with_the_cause(monkeypatch):
    monkeypatch.setattr(ops, "has_triton", lambda _: False)
    monkeypatch.setattr(ops, "triton_lacks", lambda _: "a C compiler")
    [check] = check_gpu_kernels(ODD, torch.float16, CUDA)
    assert not check.ok and "Triton needs a C compiler" in check.detail


@pytest.mark.gpu
def test_a_graph_with_a_stale_input_fails(monkeypatch):
    paged, first_lengths = TritonAttention.paged, []

    def stale(attention, q, cache, layer, metadata):
        if not first_lengths:
            first_lengths.append(metadata.token_lengths.clone())
        return paged(attention, q, cache, layer, replace(metadata, token_lengths=first_lengths[0]))

    check_graph(ODD, torch.float16, CUDA)
    monkeypatch.setattr(TritonAttention, "paged", stale)
    with pytest.raises(AssertionError, match="not close"):
        check_graph(ODD, torch.float16, CUDA)


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.real_gpu)])
def test_two_ranks_exchange_tensors(kind):
    if kind == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert "arrive whole" in check_collective([torch.device(kind, 0), torch.device(kind, 1)])


@pytest.mark.parametrize(
    ("second", "seconds", "cause"),
    [("cuda:99", 120, r"rank 1 exited with status 1: \w+Error"), ("cpu", 0.01, "0.01 s")],
)
def test_a_rank_that_fails_or_hangs_is_reported_and_none_is_left(second, seconds, cause):
    before = set(psutil.Process().children())
    with pytest.raises(Failure, match=cause):
        check_collective([CPU, torch.device(second)], seconds)
    assert set(psutil.Process().children()) <= before
