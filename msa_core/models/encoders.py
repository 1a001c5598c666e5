"""Sentence encoders and cross-encoders: BERT's family on the CPU kernels, and any other as transformers runs it.

Each works in two steps, so that its caller can tokenise on any thread and give way between batches.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from tokenizers import Encoding, Tokenizer
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from msa_core.checkpoint.encoder_files import EncoderFiles
from msa_core.errors import Unsupported, describe
from msa_core.kernels.library import kernels
from msa_core.layers.weights import Weights
from msa_core.models.bert import Bert, BertScorer, is_bert

# With padding. A CPU is fastest with batches that stay in its caches.
_BATCH_TOKENS = {"cpu": 1024, "cuda": 32768}


class Batch(NamedTuple):
    # Each row's place among the texts.
    indices: list[int]
    rows: list[Encoding]


class _Transformers:
    """Any model, in padded batches."""

    def __init__(self, files: EncoderFiles, kind: str, device: torch.device, on_cpu: torch.dtype) -> None:
        import transformers  # Slow to import.

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        dtype = on_cpu if device.type == "cpu" else torch.float16
        with _loading(files):
            model = getattr(transformers, kind).from_pretrained(files.folder, dtype=dtype, trust_remote_code=False)
        self._model = model.to(device).eval()
        self._device = device

    def states(self, rows: Sequence[Encoding], only_first: bool) -> Tensor:
        """Of all tokens end to end, or of each row's first."""
        output, real = self._forward(rows)
        states: Tensor = output.last_hidden_state
        return states[:, 0] if only_first else states[real.bool()]

    def logits(self, rows: Sequence[Encoding]) -> Tensor:
        logits: Tensor = self._forward(rows)[0].logits[:, 0]
        return logits

    def _forward(self, rows: Sequence[Encoding]) -> tuple[Any, Tensor]:
        """The model's output, and which of its positions are real."""
        config = self._model.config

        def padded(column: Callable[[Encoding], list[int]], filler: int = 0) -> Tensor:
            columns = [torch.tensor(column(row), dtype=torch.long) for row in rows]
            return pad_sequence(columns, batch_first=True, padding_value=filler).to(self._device)

        inputs = {
            "input_ids": padded(lambda row: row.ids, config.pad_token_id or 0),
            "attention_mask": padded(lambda row: row.attention_mask),
        }
        if getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = padded(lambda row: row.type_ids)
        return self._model(**inputs), inputs["attention_mask"]


@contextlib.contextmanager
def _loading(files: EncoderFiles) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The libraries' errors share no base class.
        raise Unsupported(f"can't load the model {files.name}: {describe(error)[:200]}") from None


def _weights_for_kernels(files: EncoderFiles, device: torch.device, bits: int) -> Weights | None:
    if device.type != "cpu" or not kernels():
        return None
    with _loading(files):
        weights = Weights(files, device, torch.float32, bits)
        return weights if is_bert(files, weights) else None


class _Encoder:
    def __init__(self, files: EncoderFiles, device: torch.device) -> None:
        with _loading(files):
            self._tokenizer = Tokenizer.from_file(str(files.folder / "tokenizer.json"))
        self._device = device
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(files.max_tokens)
        self._tokenizer.encode_special_tokens = True  # A "[SEP]" in a text stays text.

    def _batches(self, rows: Sequence[tuple[int, Encoding]]) -> Iterator[Batch]:
        """Rows of like length go together."""
        budget = _BATCH_TOKENS.get(self._device.type, _BATCH_TOKENS["cpu"])
        batch = Batch([], [])
        for index, row in sorted(rows, key=lambda entry: len(entry[1])):
            if batch.rows and len(row) * (len(batch.rows) + 1) > budget:
                yield batch
                batch = Batch([], [])
            batch.indices.append(index)
            batch.rows.append(row)
        if batch.rows:
            yield batch


class SentenceEncoder(_Encoder):
    def __init__(self, files: EncoderFiles, device: torch.device) -> None:
        super().__init__(files, device)
        # Its vectors are stored, and must agree between machines, so its weights are never rounded.
        weights = _weights_for_kernels(files, device, bits=0)
        self._model = Bert(files, weights) if weights else _Transformers(files, "AutoModel", device, torch.float32)
        self._pooling = files.pooling
        self._question_prefix, self._passage_prefix = files.prefixes

    def question(self, text: str) -> Batch:
        return Batch([0], [self._tokenizer.encode(self._question_prefix + text)])

    def texts(self, texts: Sequence[str], are_questions: bool = False) -> list[Batch]:
        """A text that is longer than the model reads has a row for each of its windows."""
        prefix = self._question_prefix if are_questions else self._passage_prefix
        encodings = self._tokenizer.encode_batch([prefix + text for text in texts])
        rows = [(index, row) for index, first in enumerate(encodings) for row in (first, *first.overflowing)]
        return list(self._batches(rows))

    @torch.inference_mode()
    def vectors(self, batch: Batch) -> Tensor:
        """[rows, width], of length 1, in float32 on the host."""
        states = self._model.states(batch.rows, only_first=self._pooling == "cls").float()
        if self._pooling != "cls":
            rows = states.split([len(row) for row in batch.rows])
            states = torch.stack([row[-1] if self._pooling == "last" else row.sum(0) for row in rows])
        return functional.normalize(states, dim=-1).cpu()


class CrossEncoder(_Encoder):
    def __init__(self, files: EncoderFiles, device: torch.device) -> None:
        """On a CPU it computes in int8 or bfloat16 where it can, which moves a logit by a few hundredths."""
        super().__init__(files, device)
        on_cpu = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
        weights = _weights_for_kernels(files, device, bits=8)
        kind = "AutoModelForSequenceClassification"
        self._model = BertScorer(files, weights) if weights else _Transformers(files, kind, device, on_cpu)

    def pairs(self, question: str, passages: Sequence[str]) -> list[Batch]:
        encodings = self._tokenizer.encode_batch([(question, passage) for passage in passages])
        return list(self._batches(list(enumerate(encodings))))

    @torch.inference_mode()
    def logits(self, batch: Batch) -> dict[int, float]:
        """By the passage's index."""
        return dict(zip(batch.indices, self._model.logits(batch.rows).tolist(), strict=True))
