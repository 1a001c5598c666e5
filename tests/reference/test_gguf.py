"""A GGUF file, written here from a pretrained checkpoint, against the weights that it stands for."""

import json
import shutil

import gguf
import pytest
import torch
import transformers
from torch.testing import assert_close

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import InvalidArgument, NotFound
from msa_server.gateway.nodes.requests import Prompt
from msa_server.gateway.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.cluster import start_cluster
from tests.support.steps import greedy

Q8, Q4 = gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.Q4_0


def write_gguf(path, source, kind, layers=2):
    """Gives the model with its weights as they are after rounding."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source.folder, dtype=torch.float32, num_hidden_layers=layers
    )
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_vocab_size(config.vocab_size)
    write_tokenizer(writer, source)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, parameter in model.named_parameters():
        stored, stored_kind = parameter.data, kind if parameter.dim() == 2 else gguf.GGMLQuantizationType.F32
        if "q_proj" in name or "k_proj" in name:  # GGUF has a head's two halves interleaved.
            stored = stored.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        packed = gguf.quantize(stored.numpy(), stored_kind)
        writer.add_tensor(names.get_name(name, (".weight",)), packed, raw_dtype=stored_kind)
        rounded = gguf.dequantize(gguf.quantize(parameter.data.numpy(), stored_kind), stored_kind)
        parameter.data = torch.tensor(rounded).half().float()
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


def write_tokenizer(writer, source):
    described = json.loads((source.folder / "tokenizer.json").read_bytes())
    tokens = sorted(described["model"]["vocab"], key=described["model"]["vocab"].get)
    controls = {token["content"] for token in described["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in controls else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges(
        [each if isinstance(each, str) else " ".join(each) for each in described["model"]["merges"]]
    )
    writer.add_bos_token_id(source.config["bos_token_id"])
    writer.add_eos_token_id(source.config["eos_token_id"])
    writer.add_chat_template(json.loads((source.folder / "tokenizer_config.json").read_bytes())["chat_template"])


@pytest.mark.long
async def test_a_gguf_file_gives_the_logits_of_its_rounded_weights(smol, tmp_path, monkeypatch):
    monkeypatch.setenv("MSA_CACHE_DIR", str(tmp_path / "cache"))
    model = write_gguf(tmp_path / "q4.gguf", smol, Q4)
    checkpoint, text = Checkpoint.open(str(tmp_path / "q4.gguf")), "Why is the sky blue?\n\n  In 1994, café."
    prompt = Tokenizer(checkpoint).ids(text)
    assert prompt == Tokenizer(smol).ids(text)
    assert Tokenizer(checkpoint).controls["<|im_start|>"] == Tokenizer(smol).controls["<|im_start|>"]
    async with start_cluster(tmp_path, checkpoint, grpc=False, dtype="float32", kv_tokens=256) as cluster:
        ids, logits = await greedy(cluster.gateway, Prompt(prompt), 8)
    with torch.no_grad():
        assert_close(logits, model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1], **tiny.TOLERANCE)

    write_gguf(tmp_path / "q8.gguf", smol, Q8)
    shutil.copy(tmp_path / "q4.gguf", tmp_path / "copy.gguf")
    q4, copy, q8 = (Fingerprint.of(Checkpoint.open(str(tmp_path / f"{name}.gguf"))) for name in ("q4", "copy", "q8"))
    assert q4.digest == copy.digest != q8.digest


def test_a_missing_or_damaged_file_is_named(tmp_path):
    with pytest.raises(NotFound, match="no model file"):
        Checkpoint.open(str(tmp_path / "model.gguf"))
    (tmp_path / "model.gguf").write_bytes(b"GGUF, cut short")
    with pytest.raises(InvalidArgument, match=r"model\.gguf can't be unpacked"):
        Checkpoint.open(str(tmp_path / "model.gguf"))
