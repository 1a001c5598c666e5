"""Changes a batch's logits on the device: by bias, penalties, constraint and minimum length, in that order."""

from collections.abc import Iterable, Mapping, Sequence

import numpy
import torch
from torch import Tensor

from msa_core.errors import MsaError
from msa_core.sampling.decoding import Row, Rules
from msa_core.transport.staging import Uploads, upload

_LARGEST = 1e30


class _Entries:
    """Some tokens of some rows, each with a number."""

    def __init__(self, by_row: Iterable[tuple[int, Sequence[int] | numpy.ndarray, object]], uploads: Uploads) -> None:
        """Each row comes with one number, or with one for each token."""
        parts = [(row, ids, values) for row, ids, values in by_row if len(ids)]
        self.empty = not parts
        if parts:
            self._rows = uploads.integers(numpy.concatenate([numpy.full(len(ids), row) for row, ids, _ in parts]))
            self._ids = uploads.integers(numpy.concatenate([ids for _, ids, _ in parts]))
            self._values = uploads.floats(numpy.concatenate([numpy.full(len(ids), v) for _, ids, v in parts]))

    @property
    def values(self) -> Tensor:
        return self._values.tensor

    def places(self, logits: Tensor, token_table: Tensor) -> Tensor:
        """In the flattened logits. They may repeat."""
        return token_table.index_select(0, self._ids.tensor).add_(self._rows.tensor.long(), alpha=logits.shape[1])


class RuleBatch:
    def __init__(self, rows: Sequence[Row], uploads: Uploads) -> None:
        # By row, why its constraint can't be followed. The others in the batch go on.
        self.failures: dict[int, MsaError] = {}
        ruled = {index: row.decoding.rules for index, row in enumerate(rows) if row.decoding.rules}
        answers = {index: rows[index].output[rules.answer_start :] for index, rules in ruled.items()}
        penalties = {index: rules.penalties for index, rules in ruled.items()}

        def seen(index: int) -> numpy.ndarray:
            return numpy.concatenate([ruled[index].prompt_ids, numpy.array(rows[index].output, numpy.int32)])

        self._bias = _Entries(((i, [*p.bias], [*p.bias.values()]) for i, p in penalties.items()), uploads)
        self._repeated = _Entries(
            ((i, seen(i), p.repetition) for i, p in penalties.items() if p.repetition != 1), uploads
        )
        self._present = _Entries(((i, answers[i], p.presence) for i, p in penalties.items() if p.presence), uploads)
        self._frequent = _Entries(((i, answers[i], p.frequency) for i, p in penalties.items() if p.frequency), uploads)
        too_short = [index for index, rules in ruled.items() if len(answers[index]) < rules.min_tokens]
        self._early_ends = _Entries(((i, ruled[i].end_token_ids, 0.0) for i in too_short), uploads)
        self._allowed = self._constrain(ruled, answers)
        self._constrained = uploads.integers(list(self._allowed))

    def apply(self, logits: Tensor, token_table: Tensor) -> None:
        """In place. Some logit of each row stays finite."""
        flat = logits.view(-1)
        if not self._bias.empty:
            flat.index_add_(0, self._bias.places(logits, token_table), self._bias.values)
        if not self._repeated.empty:
            places, factors = self._repeated.places(logits, token_table), self._repeated.values
            old = flat.index_select(0, places)
            flat.scatter_(0, places, torch.where(old < 0, old * factors, old / factors).clamp(-_LARGEST, _LARGEST))
        if not self._present.empty:
            places = self._present.places(logits, token_table)
            flat.scatter_(0, places, flat.index_select(0, places) - self._present.values)
        if not self._frequent.empty:
            flat.index_add_(0, self._frequent.places(logits, token_table), self._frequent.values, alpha=-1)
        if self._allowed:
            rows = self._constrained.tensor.long()
            allowed = upload(torch.stack(list(self._allowed.values())), logits.device)
            logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(~allowed, -torch.inf))
        if not self._early_ends.empty:
            longer = flat.index_fill(0, self._early_ends.places(logits, token_table), -torch.inf).view_as(logits)
            logits.copy_(torch.where(longer.isfinite().any(1, keepdim=True), longer, logits))

    def _constrain(self, ruled: Mapping[int, Rules], answers: Mapping[int, list[int]]) -> dict[int, Tensor]:
        allowed = {}
        for index, rules in ruled.items():
            try:
                if rules.constraint:
                    allowed[index] = rules.constraint.allowed(answers[index])
            except MsaError as error:
                self.failures[index] = error.with_traceback(None)
        return allowed
