"""BERT and RoBERTa on the CPU kernels, for the encoders that every question waits for.

Texts lie end to end, with no padding. It also spares a cold start the two seconds of importing transformers' models.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy
import torch
from tokenizers import Encoding
from torch import Tensor
from torch.nn import functional

from msa_core.attention.compiled import HEAD_DIMS, attend_both_ways
from msa_core.checkpoint.encoder_files import EncoderFiles
from msa_core.kernels.library import kernels
from msa_core.layers.linear import FloatLinear, Linear
from msa_core.layers.weights import Weights

# What a classifier's weights begin with, and its two last layers.
_FAMILIES = {
    "bert": ("bert.", "bert.pooler.dense", "classifier"),
    "roberta": ("roberta.", "classifier.dense", "classifier.out_proj"),
    "xlm-roberta": ("roberta.", "classifier.dense", "classifier.out_proj"),
}
_USUAL = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "layer_norm_eps")
_TABLES = {"word": "vocab_size", "position": "max_position_embeddings", "token_type": "type_vocab_size"}


def is_bert(files: EncoderFiles, weights: Weights) -> bool:
    """True if it can run here. Transformers runs any other, and those with older names for their weights."""
    config = files.config
    if config.get("model_type") not in _FAMILIES or not config.keys() >= {*_SIZES, *_TABLES.values()}:
        return False
    is_usual = all(config.get(key, value) == value for key, value in _USUAL.items())
    has_names = f"{_prefix(config, weights)}embeddings.LayerNorm.weight" in weights
    return is_usual and has_names and config["hidden_size"] // config["num_attention_heads"] in HEAD_DIMS


class Bert:
    def __init__(self, files: EncoderFiles, weights: Weights) -> None:
        config = files.config
        parts = _Parts(config, weights, _prefix(config, weights))
        self._tables = [parts.table(kind, config[rows]) for kind, rows in _TABLES.items()]
        self._norm = parts.norm("embeddings.LayerNorm")
        self._layers = [_Layer(config, parts, f"encoder.layer.{i}") for i in range(config["num_hidden_layers"])]
        # RoBERTa's positions begin after its padding token.
        self._first_position = 0 if config["model_type"] == "bert" else config.get("pad_token_id", 1) + 1

    def states(self, rows: Sequence[Encoding], only_first: bool) -> Tensor:
        """Of all tokens end to end, or of each row's first."""
        words, positions, types = self._tables
        lengths = [len(row) for row in rows]
        places = numpy.concatenate([numpy.arange(length) for length in lengths]) + self._first_position
        hidden = words[torch.tensor([id for row in rows for id in row.ids])].float() + positions[places]
        hidden += types[torch.tensor([id for row in rows for id in row.type_ids])] if len(types) > 1 else types
        hidden = self._norm(hidden)
        for layer in self._layers:
            hidden = layer(hidden, lengths, only_first and layer is self._layers[-1])
        return hidden


class BertScorer(Bert):
    def __init__(self, files: EncoderFiles, weights: Weights) -> None:
        super().__init__(files, weights)
        size = files.config["hidden_size"]
        _, dense, last = _FAMILIES[files.config["model_type"]]
        self._dense, self._last = (
            FloatLinear(weights.tensor(f"{name}.weight", outputs, size), weights.tensor(f"{name}.bias", outputs))
            for name, outputs in ((dense, size), (last, 1))
        )

    def logits(self, rows: Sequence[Encoding]) -> Tensor:
        return self._last(self._dense(self.states(rows, only_first=True)).tanh_())[:, 0]


class _Parts:
    def __init__(self, config: dict[str, Any], weights: Weights, prefix: str) -> None:
        self._size, self._eps = config["hidden_size"], config["layer_norm_eps"]
        self._weights = weights
        self._prefix = prefix

    def table(self, kind: str, rows: int) -> Tensor:
        return self._weights.stored(f"{self._prefix}embeddings.{kind}_embeddings.weight", (rows, self._size))

    def norm(self, name: str) -> torch.nn.LayerNorm:
        norm = torch.nn.LayerNorm(self._size, self._eps).requires_grad_(False)
        norm.weight.data = self._weights.tensor(f"{self._prefix}{name}.weight", self._size)
        norm.bias.data = self._weights.tensor(f"{self._prefix}{name}.bias", self._size)
        return norm

    def linear(self, outputs: int, inputs: int, *names: str) -> Linear:
        """Several are fused."""
        weight = torch.cat([self._weights.stored(f"{self._prefix}{name}.weight", (outputs, inputs)) for name in names])
        bias = torch.cat([self._weights.tensor(f"{self._prefix}{name}.bias", outputs) for name in names])
        return self._weights.linear_of(names[0], weight, bias)


class _Layer:
    def __init__(self, config: dict[str, Any], parts: _Parts, name: str) -> None:
        size, mlp_size = config["hidden_size"], config["intermediate_size"]
        self._heads = config["num_attention_heads"]
        self._q = parts.linear(size, size, f"{name}.attention.self.query")
        self._kv = parts.linear(size, size, f"{name}.attention.self.key", f"{name}.attention.self.value")
        self._output = parts.linear(size, size, f"{name}.attention.output.dense")
        self._attention_norm = parts.norm(f"{name}.attention.output.LayerNorm")
        self._up = parts.linear(mlp_size, size, f"{name}.intermediate.dense")
        self._down = parts.linear(size, mlp_size, f"{name}.output.dense")
        self._mlp_norm = parts.norm(f"{name}.output.LayerNorm")

    def __call__(self, hidden: Tensor, lengths: list[int], only_first: bool) -> Tensor:
        library = kernels()
        assert library
        kv = self._kv(hidden).view(len(hidden), 2, self._heads, -1)
        if only_first:
            hidden = hidden[list(accumulate(lengths[:-1], initial=0))]
        q = self._q(hidden).view(len(hidden), self._heads, -1)
        attended = attend_both_ways(library, q, [1] * len(lengths) if only_first else lengths, kv, lengths)
        hidden = self._attention_norm(self._output(attended.flatten(1)).add_(hidden))
        output: Tensor = self._mlp_norm(self._down(functional.gelu(self._up(hidden))).add_(hidden))
        return output


def _prefix(config: dict[str, Any], weights: Weights) -> str:
    return "" if "embeddings.word_embeddings.weight" in weights else _FAMILIES[config["model_type"]][0]
