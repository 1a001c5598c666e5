"""Sentence encoders and cross-encoders, as transformers runs them.

Each works in two steps, so that its caller can tokenise on any thread and give way between batches.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from tokenizers import Encoding, Tokenizer
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from msa_core.checkpoint.encoder_files import EncoderFiles
from msa_core.errors import Unsupported, describe

# With padding. A CPU is fastest with batches that stay in its caches.
_BATCH_TOKENS = {"cpu": 1024, "cuda": 32768}


class Batch(NamedTuple):
    # Each row's place among the texts.
    indices: list[int]
    rows: list[Encoding]


class _Transformer:
    def __init__(self, files: EncoderFiles, kind: str, device: torch.device, on_cpu: torch.dtype) -> None:
        import transformers  # Slow to import, and a native checkpoint never needs it.

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        dtype = on_cpu if device.type == "cpu" else torch.float16
        try:
            self._tokenizer = Tokenizer.from_file(str(files.folder / "tokenizer.json"))
            model = getattr(transformers, kind).from_pretrained(files.folder, dtype=dtype, trust_remote_code=False)
        except Exception as error:  # The libraries' errors share no base class.
            raise Unsupported(f"can't load the model {files.name}: {describe(error)[:200]}") from None
        self._model = model.to(device).eval()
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

    def _forward(self, batch: Batch) -> tuple[Any, Tensor]:
        """The model's output, and which of its positions are real."""
        config = self._model.config

        def padded(column: Callable[[Encoding], list[int]], filler: int = 0) -> Tensor:
            rows = [torch.tensor(column(row), dtype=torch.long) for row in batch.rows]
            return pad_sequence(rows, batch_first=True, padding_value=filler).to(self._device)

        inputs = {
            "input_ids": padded(lambda row: row.ids, config.pad_token_id or 0),
            "attention_mask": padded(lambda row: row.attention_mask),
        }
        if getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = padded(lambda row: row.type_ids)
        return self._model(**inputs), inputs["attention_mask"]


class SentenceEncoder(_Transformer):
    def __init__(self, files: EncoderFiles, device: torch.device) -> None:
        super().__init__(files, "AutoModel", device, torch.float32)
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
        output, real = self._forward(batch)
        states = output.last_hidden_state.float()
        match self._pooling:
            case "cls":
                pooled = states[:, 0]
            case "last":
                pooled = states[torch.arange(len(states), device=self._device), real.sum(1) - 1]
            case _:
                pooled = (states * real[..., None]).sum(1)
        return functional.normalize(pooled, dim=-1).cpu()


class CrossEncoder(_Transformer):
    def __init__(self, files: EncoderFiles, device: torch.device) -> None:
        # Where a CPU multiplies bfloat16, that is 1.7 times as fast and moves a logit by a few hundredths.
        on_cpu = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
        super().__init__(files, "AutoModelForSequenceClassification", device, on_cpu)

    def pairs(self, question: str, passages: Sequence[str]) -> list[Batch]:
        encodings = self._tokenizer.encode_batch([(question, passage) for passage in passages])
        return list(self._batches(list(enumerate(encodings))))

    @torch.inference_mode()
    def logits(self, batch: Batch) -> dict[int, float]:
        """By the passage's index."""
        output, _ = self._forward(batch)
        return dict(zip(batch.indices, output.logits[:, 0].tolist(), strict=True))
