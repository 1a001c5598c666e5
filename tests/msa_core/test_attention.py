import sys
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close

from msa_core.attention import choose
from msa_core.attention.compiled import HEAD_DIMS, CompiledAttention
from msa_core.attention.flash import FlashAttention
from msa_core.attention.interface import AttentionBackend
from msa_core.attention.metadata import PackedMetadata
from msa_core.attention.pytorch import TorchAttention
from msa_core.attention.triton import TritonAttention
from msa_core.errors import InvalidArgument, Unsupported
from msa_core.kernels import ops
from msa_core.kernels.library import Kernels, usable_builds
from msa_core.kernels.quantization import dequantize
from msa_core.selftest.attention import MEMORY_LAYER, Heads, RunShape, fused_example, paged_example
from tests.support import flash_stand_in, tiny
from tests.support.cluster import ask, start_cluster
from tests.support.reference import assert_logits_of

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
HEADS = Heads(query=6, kv=2, size=32)
# (queries, token slots, memory slots) for each run.
BATCHES = {
    "prompts": [(5, 5, 0), (1, 1, 0), (33, 33, 0)],
    "long-prompts": [(40, 40, 7), (17, 17, 0)],
    "with-context": [(4, 19, 16), (1, 3, 0), (600, 650, 21)],
    "decode-one": [(1, 16, 0)],
    "decode-equal": [(1, 40, 3), (1, 38, 5)],
    "decode-ragged": [(1, 300, 0), (1, 1, 70), (1, 256, 0), (1, 257, 300), (1, 1500, 1)],
    "decode-padded": [(1, 9, 5), (1, 0, 0), (1, 0, 4)],
    "decode-and-append": [(1, 70, 9), (12, 290, 0), (1, 0, 0), (1, 9, 0)],
    "drafts-across-spans": [(16, 65, 0), (17, 130, 3), (5, 5, 62), (3, 64, 0)],
}


class Backend(NamedTuple):
    attention: AttentionBackend
    device: torch.device
    dtype: torch.dtype
    tolerance: float

    def example(self, runs, int8=False):
        shapes = [RunShape(*run) for run in runs]
        return paged_example(shapes, HEADS, self.attention.block_size, self.dtype, int8, self.device)

    def check(self, actual, expected):
        assert_close(actual.cpu(), expected, atol=self.tolerance, rtol=0)


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", flash_stand_in)


@pytest.fixture(
    params=[
        "torch-cpu",
        *usable_builds(),
        "triton-oracles",
        "flash-stand-in",
        pytest.param("torch-cuda", marks=pytest.mark.gpu),
        pytest.param("triton-cuda", marks=pytest.mark.gpu),
        pytest.param("flash-cuda", marks=pytest.mark.gpu),
    ]
)
def backend(request):
    device = CUDA if request.param.endswith("cuda") else CPU
    if path := usable_builds().get(request.param):
        return Backend(CompiledAttention(Kernels(request.param, path)), device, torch.float32, 1e-5)
    if request.param.startswith("torch"):
        return Backend(TorchAttention(), device, torch.float32, 1e-5)
    if request.param.startswith("triton"):
        return Backend(TritonAttention(), device, torch.float32, 1e-5)
    if device == CUDA:
        pytest.importorskip("flash_attn")
    else:
        request.getfixturevalue("stand_in")
    return Backend(FlashAttention(), device, torch.float16, 4e-3)


def by_definition(q, query_lengths, contexts):
    parts = zip(q.cpu().split(query_lengths), contexts, strict=True)
    return torch.cat([flash_stand_in.attend(own, kv[:, 0], kv[:, 1])[0] for own, kv in parts])


@pytest.mark.parametrize("lengths", [[1], [5, 1, 33], [600, 64]], ids=str)
def test_packed_attention_sees_no_later_token_and_no_other_sequence(backend, lengths):
    q, kv = fused_example(sum(lengths), HEADS, backend.dtype, backend.device)
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=backend.device)
    actual = backend.attention.packed(q, kv, PackedMetadata(starts, lengths))
    backend.check(actual, by_definition(q, lengths, kv.cpu().split(lengths)))


@pytest.mark.parametrize("int8", [False, True], ids=["full", "int8"])
@pytest.mark.parametrize("runs", BATCHES.values(), ids=BATCHES)
def test_paged_attention_reads_a_layers_memory_and_the_tokens_and_nothing_else(backend, runs, int8):
    example = backend.example(runs, int8)
    query_lengths = [queries for queries, _, _ in runs]
    real = torch.tensor([tokens > 0 for _, tokens, _ in runs]).repeat_interleave(torch.tensor(query_lengths))
    tokens_alone = [kv[memory:] for kv, (_, _, memory) in zip(example.contexts, runs, strict=True)]
    for layer, contexts in ((0, tokens_alone), (MEMORY_LAYER, example.contexts)):
        actual = backend.attention.paged(example.q, example.cache, layer, example.metadata).cpu()
        assert actual.isfinite().all()
        backend.check(actual[real], by_definition(example.q, query_lengths, contexts)[real])


@pytest.mark.parametrize("first", [1, 3, 30])
def test_runs_of_one_sequence_share_its_table_row_and_differ_in_memory(backend, first):
    example = backend.example([(40, 50, 6)])
    whole = example.metadata
    halves = replace(
        whole,
        query_starts=whole.slots.new_tensor([0, first, 40]),
        table_rows=whole.table_rows.repeat(2),
        token_starts=whole.token_starts.repeat(2),
        token_lengths=whole.slots.new_tensor([10 + first, 50]),
        memory_lengths=whole.slots.new_tensor([[0, 6]]),
        max_query_length=max(first, 40 - first),
    )
    [kv] = example.contexts
    expected = by_definition(example.q, [first, 40 - first], [kv[6 : 16 + first], kv])
    backend.check(backend.attention.paged(example.q, example.cache, 0, halves), expected)


@pytest.mark.parametrize("int8", [False, True], ids=["full", "int8"])
@pytest.mark.parametrize("slots", [[9, 0, 31], [-1, 30, -1, 4], [-1, -1]], ids=str)
def test_kv_is_stored_in_its_slots_and_padding_nowhere(backend, slots, int8):
    _, kv = fused_example(len(slots), HEADS, backend.dtype, backend.device)
    row, dtype = (HEADS.size + 4, torch.int8) if int8 else (HEADS.size, backend.dtype)
    cache = torch.full((8, 4, 2, HEADS.kv, row), 7, dtype=dtype, device=backend.device)
    backend.attention.store(kv, cache, torch.tensor(slots, dtype=torch.int32, device=backend.device))
    for slot, stored in enumerate(cache.cpu().flatten(0, 1)):
        if slot in slots:
            expected = kv[slots.index(slot)].cpu().float()
            half_a_step = expected.abs().max().item() / 254
            assert_close(dequantize(stored, torch.float32).float(), expected, atol=half_a_step * int8, rtol=0)
        else:
            assert (stored == 7).all()


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int8])
def test_the_compiled_kernel_reads_every_kind_of_cache(build, dtype, head_dim):
    attention = choose.choose_attention("auto", CPU, torch.float32, head_dim, 7)
    assert attention.name == ("compiled" if build else "torch")
    runs = [RunShape(1, 130, 10), RunShape(4, 66), RunShape(16, 20, 11), RunShape(70, 101, 50), RunShape(33, 33)]
    int8 = dtype == torch.int8
    example = paged_example(runs, Heads(6, 3, head_dim), 7, torch.float32 if int8 else dtype, int8, CPU)
    q = 3 * example.q.float()
    actual = attention.paged(q, example.cache, MEMORY_LAYER, example.metadata)
    assert_close(actual, by_definition(q, [1, 4, 16, 70, 33], example.contexts), atol=2e-5, rtol=0)


def test_a_gpu_gets_triton_even_where_flash_is_installed(stand_in, monkeypatch):
    monkeypatch.setattr(ops, "has_triton", lambda _: True)
    attention = choose.choose_attention("auto", CUDA, torch.bfloat16, 128, None)
    assert (attention.name, attention.block_size, attention.capturable) == ("triton", 16, True)


@pytest.mark.parametrize(("capability", "cause"), [((7, 5), "Ampere"), ((9, 0), "installed")])
def test_a_gpu_without_triton_falls_back_and_says_why(capability, cause, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(ops, "triton_lacks", ops.triton_lacks.__wrapped__)
    torch.backends.cuda.enable_cudnn_sdp(True)
    assert choose.choose_attention("auto", CUDA, torch.float16, 128, None).name == "torch"
    assert cause in caplog.text
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    with pytest.raises(Unsupported, match=cause):
        choose.choose_attention("triton", CUDA, torch.float16, 128, None)


def test_an_unknown_back_end_is_refused_by_name():
    with pytest.raises(InvalidArgument, match="'xformers'"):
        choose.choose_attention("xformers", CPU, torch.float32, 128, None)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
async def test_the_whole_path_runs_on_flash_attention(device, request, monkeypatch, tmp_path):
    if device == "cuda":
        pytest.importorskip("flash_attn")
    else:
        request.getfixturevalue("stand_in")
        monkeypatch.setattr(choose, "_flash_lacks", lambda *_: None)
    settings = {"device": device, "dtype": "float16", "kv_tokens": 8192, "attention": "flash"}
    async with start_cluster(tmp_path, corpus=tiny.CORPUS, **settings) as cluster:
        assert cluster.decode[0].engine.core.scheduler.pool.block_size == 256
        for case in tiny.CASES[10:15]:
            assert (await ask(cluster.api, case["question"])).transcript == case["transcript"]
        await assert_logits_of(cluster.gateway, tiny.CASES[12:14], tolerance={"atol": 0.05, "rtol": 0})  # float16's.


@pytest.mark.parametrize(
    ("device", "capability", "dtype", "installed", "lacking"),
    [
        ("cuda", (9, 0), torch.bfloat16, True, None),
        ("cuda", (8, 0), torch.float16, True, None),
        ("cuda", (7, 5), torch.float16, True, "Ampere"),
        ("cuda", (9, 0), torch.float32, True, "float16"),
        ("cuda", (9, 0), torch.bfloat16, False, "`gpu` extra"),
        ("cpu", None, torch.bfloat16, True, "CUDA"),
    ],
)
def test_flash_is_refused_with_the_cause_where_it_cannot_run(
    device, capability, dtype, installed, lacking, monkeypatch
):
    monkeypatch.setitem(sys.modules, "flash_attn", flash_stand_in if installed else None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    arguments = (torch.device(device), dtype, 128, None)
    if lacking:
        with pytest.raises(Unsupported, match=lacking):
            choose.choose_attention("flash", *arguments)
    else:
        assert choose.choose_attention("flash", *arguments).name == "flash"


def test_flash_refuses_a_block_size_it_cannot_page(stand_in):
    with pytest.raises(InvalidArgument, match="256"):
        FlashAttention(16)
