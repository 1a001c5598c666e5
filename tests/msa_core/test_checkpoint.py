import pytest
import torch
from safetensors.torch import load_file, save_file

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import Corrupt, InvalidArgument, Mismatch, MsaError, NotFound
from msa_core.models.loader import load_model
from msa_core.runtime.device import pick_device, pick_dtype
from msa_core.settings import NodeSettings
from tests.support import tiny

CPU = NodeSettings(device="cpu")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "homemade"}, "homemade"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "yarn"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "linear"),
        ({"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 2}, "sliding_window"),
        ({"msa_config": {"chunk_reduce_method": "median"}}, "median"),
        ({"msa_config": {"head_reduce_method": "last"}}, "head"),
        ({"msa_config": {"decouple_pooling_mode": "max"}}, "decouple_pooling_mode"),
        ({"msa_config": {"rewrite_position": False}}, "rewrite_position"),
        ({"msa_config": {"router_layer_idx": "2,9"}}, "router_layer_idx"),
        ({"msa_config": {"pooling_kernel_size": None}}, "pooling_kernel_size"),
        ({"num_attention_heads": "four"}, "num_attention_heads"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor"),
        ({"rope_scaling": 3}, "bad value"),
        ({"intermediate_size": 96}, "gate_proj"),
        ({"tie_word_embeddings": False}, "lm_head"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(changes, named, tmp_path):
    with pytest.raises(MsaError, match=named):
        load_model(tiny.variant(tmp_path / "model", **changes), CPU)


@pytest.mark.parametrize(
    ("settings", "top_k"),
    [({"doc_top_k": 2}, 2), ({"doc_top_k": None, "top_k_docs": 7}, 7), ({"doc_top_k": None, "top_k_docs": None}, 16)],
)
def test_top_k_comes_from_either_key(settings, top_k, tmp_path):
    assert tiny.variant(tmp_path / "model", settings).native.top_k == top_k


def test_qwen3_is_native_if_it_has_an_msa_config(tmp_path):
    assert tiny.variant(tmp_path / "native", model_type="qwen3").native == tiny.checkpoint().native
    assert tiny.ordinary(tmp_path / "ordinary").native is None


def test_all_layers_can_route(tmp_path):
    assert tiny.variant(tmp_path / "model", {"router_layer_idx": "all"}).native.layers == (0, 1, 2, 3)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(name, tmp_path):
    (tiny.variant(tmp_path / "model").folder / name).unlink()
    with pytest.raises(NotFound, match=name):
        Checkpoint.open(str(tmp_path / "model"))


def test_truncated_weights_are_named(tmp_path):
    checkpoint = tiny.variant(tmp_path / "model")
    checkpoint.weight_files[0].write_bytes(checkpoint.weight_files[0].read_bytes()[:5000])
    with pytest.raises(Corrupt, match=r"model\.safetensors"):
        load_model(checkpoint, CPU)


def test_a_fingerprint_follows_content_and_not_place(tmp_path):
    original, copy = Fingerprint.of(tiny.checkpoint(), "float32"), tiny.variant(tmp_path / "model")
    original.require(Fingerprint.of(copy, "float32"), "ours", "theirs")
    with pytest.raises(Mismatch, match="dtype bfloat16 against float32"):
        original.require(Fingerprint.of(copy, "bfloat16"), "ours", "theirs")

    weights = {name: tensor.clone() for name, tensor in load_file(copy.weight_files[0]).items()}
    weights["model.norm.weight"][3] += 1
    save_file(weights, copy.weight_files[0])
    with pytest.raises(Mismatch, match=r": weights \w+ against \w+$"):
        original.require(Fingerprint.of(copy, "float32"), "ours", "theirs")


@pytest.mark.parametrize(("amx", "expected"), [(False, torch.float32), (True, torch.bfloat16)])
def test_a_cpu_uses_bfloat16_only_where_it_is_fast(amx, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    assert pick_dtype("auto", "bfloat16", torch.device("cpu")) == expected
    assert pick_dtype("auto", "float32", torch.device("cpu")) == torch.float32


def test_an_unknown_device_or_dtype_is_named():
    for name in ("gpu", "cuda:99"):
        with pytest.raises(MsaError, match=name):
            pick_device(name)
    with pytest.raises(InvalidArgument, match="int4"):
        pick_dtype("int4", "float32", torch.device("cpu"))
