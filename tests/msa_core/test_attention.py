import sys

import pytest
import torch
from torch.testing import assert_close

from msa_core.attention import choose
from msa_core.attention.compiled import HEAD_DIMS, CompiledAttention
from msa_core.attention.flash import FlashAttention
from msa_core.attention.pytorch import TorchAttention
from msa_core.errors import InvalidArgument, Unsupported
from msa_core.kernels.library import Kernels, usable_builds
from msa_core.kv.quantization import quantize
from tests.support import flash_stand_in, tiny
from tests.support.cluster import ask, start_cluster

HEADS, KV_HEADS, HEAD_DIM = 6, 2, 32
# (queries, slots) per sequence.
BATCHES = {
    "prompts": [(5, 5), (1, 1), (33, 33)],
    "with-context": [(4, 19), (1, 3), (600, 650)],
    "decode-one": [(1, 16)],
    "decode-equal": [(1, 40), (1, 40)],
    "decode-ragged": [(1, 300), (1, 1), (1, 256), (1, 257), (1, 1500)],
    "decode-and-append": [(1, 70), (12, 290), (1, 9)],
    "drafts-across-spans": [(16, 65), (17, 130), (5, 5), (3, 64)],
}


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", flash_stand_in)


@pytest.fixture(
    params=[
        "torch-cpu",
        *usable_builds(),
        "flash-stand-in",
        pytest.param("torch-cuda", marks=pytest.mark.gpu),
        pytest.param("flash-cuda", marks=pytest.mark.gpu),
    ]
)
def backend(request):
    """The attention, its tensors' options, and how close it must come."""
    device = "cuda" if request.param.endswith("cuda") else "cpu"
    if path := usable_builds().get(request.param):
        return CompiledAttention(Kernels(request.param, path)), {"device": device, "dtype": torch.float32}, 1e-5
    if request.param.startswith("torch"):
        return TorchAttention(), {"device": device, "dtype": torch.float32}, 1e-5
    if device == "cuda":
        pytest.importorskip("flash_attn")
    else:
        request.getfixturevalue("stand_in")
    return FlashAttention(), {"device": device, "dtype": torch.float16}, 4e-3


def make(batch, options):
    torch.manual_seed(0)
    # Slices of one wider tensor, as the fused projection gives them.
    q = torch.randn(sum(n for n, _ in batch), HEADS + 4, HEAD_DIM, **options)[:, :HEADS]
    kvs = [torch.randn(slots, 2, KV_HEADS, HEAD_DIM, **options) for _, slots in batch]
    parts = zip(q.split([n for n, _ in batch]), kvs, strict=True)
    return q, kvs, torch.cat([flash_stand_in.attend(own, kv[:, 0], kv[:, 1]) for own, kv in parts])


@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_packed_attention_sees_the_context_and_no_later_token(backend, batch):
    attention, options, tolerance = backend
    q, kvs, expected = make(batch, options)
    assert_close(attention.packed(q, torch.cat(kvs), *zip(*batch, strict=True)), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_paged_attention_reads_scattered_blocks_and_nothing_else(backend, batch):
    attention, options, tolerance = backend
    q, kvs, expected = make(batch, options)
    size = attention.block_size
    width = -(-max(map(len, kvs)) // size)
    junk = torch.nan if options["device"] == "cpu" else 100  # Only a CPU's pool starts uninitialised.
    pool = torch.full((width * len(batch), size, 2, KV_HEADS, HEAD_DIM), junk, **options)
    tables = torch.randperm(len(pool), dtype=torch.int32, device=options["device"]).view(len(batch), width)
    for table, kv in zip(tables, kvs, strict=True):
        for block, part in zip(table, kv.split(size), strict=False):
            pool[block, : len(part)] = part
    assert_close(attention.paged(q, pool, tables, *zip(*batch, strict=True)), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int8])
def test_the_kernel_reads_every_kind_of_pool(build, dtype, head_dim):
    torch.manual_seed(0)
    q, pool = 3 * torch.randn(21, 6, head_dim), torch.randn(60, 7, 2, 3, head_dim)
    pool = quantize(pool) if dtype == torch.int8 else pool.to(dtype)
    rest = (torch.randperm(60, dtype=torch.int32).view(3, 20), [1, 4, 16], [140, 66, 31])
    expected = TorchAttention().paged(q, pool if dtype == torch.int8 else pool.float(), *rest)
    if build:
        assert_close(CompiledAttention(build).paged(q, pool, *rest), expected, atol=2e-5, rtol=0)
    assert isinstance(choose.choose_attention("auto", q.device, q.dtype, head_dim, 7), CompiledAttention) == bool(build)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
async def test_the_whole_path_runs_on_flash_attention(device, request, monkeypatch, tmp_path):
    if device == "cuda":
        pytest.importorskip("flash_attn")
    else:
        request.getfixturevalue("stand_in")
        monkeypatch.setattr(choose, "_flash_lacks", lambda *_: None)
    async with start_cluster(tmp_path, corpus=tiny.CORPUS, device=device, dtype="float16", kv_tokens=8192) as cluster:
        assert cluster.decode[0].engine.scheduler.blocks.block_size == 256
        for case in tiny.CASES[10:15]:
            assert (await ask(cluster.api, case["question"])).transcript == case["transcript"]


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
def test_flash_is_picked_wherever_it_can_run(device, capability, dtype, installed, lacking, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", flash_stand_in if installed else None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    arguments = (torch.device(device), dtype, 128, None)
    assert isinstance(choose.choose_attention("auto", *arguments), TorchAttention if lacking else FlashAttention)
    if lacking:
        with pytest.raises(Unsupported, match=lacking):
            choose.choose_attention("flash", *arguments)


def test_flash_refuses_a_block_size_it_cannot_page(stand_in):
    with pytest.raises(InvalidArgument, match="256"):
        FlashAttention(16)
