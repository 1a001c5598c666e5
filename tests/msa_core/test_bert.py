"""The encoders on the CPU kernels, against transformers."""

import shutil

import pytest
import torch
import transformers
from torch.testing import assert_close

from msa_core.checkpoint.encoder_files import EncoderFiles
from msa_core.kernels.quantization import round_rows
from msa_core.models.bert import Bert
from msa_core.models.encoders import CrossEncoder, SentenceEncoder
from tests.support import tiny

CPU = torch.device("cpu")
TEXTS = ["a", tiny.CORPUS[0], " ".join(tiny.CORPUS[:6])]
FAMILIES = [("bert", {}), ("xlm-roberta", {"type_vocab_size": 1}), ("roberta", {}), ("bert", {"hidden_act": "relu"})]


def saved(folder, kind, family, overrides):
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 72, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=31_000, num_labels=1, **shape | overrides)
    model = kind.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(1 if "LayerNorm.weight" in name else 0, 0.2)
        if "encoder.layer" in name and parameter.dim() == 2:
            parameter.copy_(torch.mul(*round_rows(parameter)))
    model.save_pretrained(folder)
    shutil.copy(tiny.ENCODER / "tokenizer.json", folder)
    return model


def inputs_of(model, row):
    types = row.type_ids if model.config.type_vocab_size > 1 else [0] * len(row)
    first = 0 if model.config.model_type == "bert" else model.config.pad_token_id + 1
    columns = {"input_ids": row.ids, "token_type_ids": types, "position_ids": range(first, first + len(row))}
    return {name: torch.tensor([list(column)]) for name, column in columns.items()}


@pytest.mark.parametrize("pooling", ["cls_token", "mean_tokens", "lasttoken"])
@pytest.mark.parametrize(("family", "overrides"), FAMILIES)
def test_vectors_match(build, family, overrides, pooling, tmp_path):
    model = saved(tmp_path, transformers.AutoModel, family, overrides | {"pad_token_id": 0})
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(f'{{"pooling_mode_{pooling}": true}}')
    encoder = SentenceEncoder(EncoderFiles.open(str(tmp_path)), CPU)
    assert isinstance(encoder._model, Bert) == bool(build and "hidden_act" not in overrides)
    [batch] = encoder.texts(TEXTS)
    for row, vector in zip(batch.rows, encoder.vectors(batch), strict=True):
        [states] = model(**inputs_of(model, row)).last_hidden_state
        pooled = {"cls_token": states[0], "mean_tokens": states.mean(0), "lasttoken": states[-1]}[pooling]
        assert_close(vector, pooled / pooled.norm(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("family", "overrides"), FAMILIES[:3])
def test_a_rerankers_logits_are_those_of_its_rounded_weights(build, family, overrides, tmp_path):
    if not build:
        pytest.skip("transformers runs it then")
    model = saved(tmp_path, transformers.AutoModelForSequenceClassification, family, overrides)
    reranker = CrossEncoder(EncoderFiles.open(str(tmp_path)), CPU)
    [batch] = reranker.pairs("Which one?", TEXTS)
    expected = [float(model(**inputs_of(model, row)).logits) for row in batch.rows]
    assert reranker.logits(batch) == pytest.approx(dict(zip(batch.indices, expected, strict=True)), abs=3e-3)
