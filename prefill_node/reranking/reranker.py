"""Late interaction: each word of a question takes its best match among a passage's words.

A word's vector is the sum of its tokens' whitened embeddings, so this needs no forward pass and no bank's router.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from msa_core.errors import InvalidArgument
from msa_core.models.loader import Model
from msa_core.proto import node
from prefill_node.adapting.whitening import whitening

_WIDTH = 256
_VOCABULARY_SAMPLE = 16384
_PLACES = 16
# A cosine up to this is no match, and from there it rises to a whole one.
_FLOOR = 0.5
# BM25's: how soon repeats stop counting, and how much a long passage is marked down.
_SATURATION, _LENGTH_SHARE = 1.2, 0.75
# Matches count again if they lie within so many words, and again if they are neighbours in the question's order.
_WINDOW, _STRIDE = 16, 4
_WEIGHTS = (0.4, 0.4, 0.2)
# A passage's subject is in its first words, which are its title if it has one.
_SUBJECT_WORDS = (2, 4)
_NAMED_WEIGHT = 0.4
# Vocabularies list common tokens first, after the 256 bytes. A word of this much log-rank counts in full.
_BYTES, _RARE = 256, 9.0


class Reranker:
    def __init__(self, model: Model) -> None:
        self._model = model

    def rerank(self, request: node.RerankRequest) -> node.RerankResponse:
        self._check(request)
        vectors, rarity = self._words(request.word_lengths, request.word_token_ids)
        rows = [torch.tensor(list(passage.indices) or [-1], dtype=torch.long) for passage in request.passages]
        # Word -1 pads, and matches nothing.
        passages = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(vectors.device)
        response = node.RerankResponse()
        for question in (list(question.indices) or [-1] for question in request.questions):
            matches = _matches(vectors[question], vectors)[:, passages]
            best = matches.amax(2)
            weights = _weights(best, rarity[question])
            coverage = weights @ best
            if request.HasField("read"):
                open_words = weights * (1 - best[:, request.read])
                scores = _scores(matches, open_words / open_words.sum().clamp_min(1e-6), passages)
                scores = scores.lerp(_named(vectors, rarity, passages, request.read, question), _NAMED_WEIGHT)
            else:
                scores = _scores(matches, weights, passages)
            response.matches.add(scores=scores.tolist(), coverage=coverage.tolist())
        return response

    def _words(self, lengths: Sequence[int], token_ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Each word's unit vector and its rarity from 0 to 1, and then the padding's."""
        table, signs = self._table
        ids, counts = (torch.tensor(list(v), dtype=torch.long, device=table.device) for v in (token_ids, lengths))
        owners = torch.repeat_interleave(counts)
        starts = torch.tensor([*accumulate(lengths, initial=0)], device=table.device)
        # Where tokens are single letters, a plain sum would make all words of like letters alike.
        tokens = table[ids] * signs[(torch.arange(len(ids), device=table.device) - starts[owners]) % _PLACES]
        vectors = tokens.new_zeros(len(counts) + 1, _WIDTH).index_add_(0, owners, tokens)
        ranks = tokens.new_zeros(len(counts) + 1).index_add_(0, owners, (ids - _BYTES).clamp_min(8).log())
        return functional.normalize(vectors, dim=-1), (ranks / _RARE).clamp_max(1)

    @cached_property
    def _table(self) -> tuple[Tensor, Tensor]:
        """Every token's whitened embedding under a random projection, and random signs for each place in a word."""
        embeddings, chance = self._model.decoder.embeddings, torch.Generator().manual_seed(0)
        some = _unit(embeddings[:: max(1, len(embeddings) // _VOCABULARY_SAMPLE)])
        matrix = whitening(some.T.cov().cpu().double())
        # Turned back to the model's own axes, since the signs of eigenvectors differ between machines.
        matrix = matrix @ functional.normalize(matrix, dim=0).T
        matrix = (matrix.float() @ torch.randn(len(matrix), _WIDTH, generator=chance)).to(some.device)
        blocks = ((_unit(block) - some.mean(0)) @ matrix for block in embeddings.split(8192))
        signs = torch.randint(2, (_PLACES, _WIDTH), generator=chance) * 2.0 - 1
        return torch.cat([block.bfloat16() for block in blocks]), signs.to(some.device)

    def _check(self, request: node.RerankRequest) -> None:
        self._model.checkpoint.require_tokens(request.word_token_ids or [0])
        if min(request.word_lengths, default=1) < 1 or sum(request.word_lengths) != len(request.word_token_ids):
            raise InvalidArgument("the words' lengths don't add up to their tokens")
        texts = [text.indices for text in (*request.questions, *request.passages) if text.indices]
        if not all(0 <= min(text) <= max(text) < len(request.word_lengths) for text in texts):
            raise InvalidArgument("a text names a word that wasn't given")
        if not 0 <= request.read < len(request.passages):
            raise InvalidArgument("reranking needs passages, with the one that was read among them")


def _unit(embeddings: Tensor) -> Tensor:
    return functional.rms_norm(embeddings.float(), embeddings.shape[1:], eps=1e-12)


def _matches(words: Tensor, others: Tensor) -> Tensor:
    return ((words @ others.T - _FLOOR) / (1 - _FLOOR)).clamp(0, 1)


def _weights(best: Tensor, rarity: Tensor) -> Tensor:
    """They sum to 1 over the last axis of `rarity`. A word counts less the more of these passages have it."""
    having = best.square().sum(-1)
    weights = rarity * torch.log1p((best.shape[-1] - having + 0.5) / (having + 0.5))
    return weights / weights.sum(-1, keepdim=True).clamp_min(1e-6)


def _scores(matches: Tensor, weights: Tensor, passages: Tensor) -> Tensor:
    """`matches` is [the question's words, passages, their words]."""
    lengths, counts = (passages >= 0).sum(1).float(), matches.square().sum(2)
    stretch = 1 - _LENGTH_SHARE + _LENGTH_SHARE * lengths / lengths.mean().clamp_min(1)
    anywhere = weights @ (counts / (counts + _SATURATION * stretch))
    padded = functional.pad(matches, (0, _WINDOW))
    together = torch.einsum("q,qpw->pw", weights, functional.max_pool1d(padded, _WINDOW, _STRIDE)).amax(1)
    in_order = (weights[:-1] + weights[1:]) / 2 @ (padded[:-1, :, :-1] * padded[1:, :, 1:]).amax(2)
    return weights.new_tensor(_WEIGHTS) @ torch.stack([anywhere, together, in_order])


def _named(vectors: Tensor, rarity: Tensor, passages: Tensor, read: int, question: list[int]) -> Tensor:
    """How much of each passage's subject is in the one that was read, or in the question."""
    subjects = passages[:, : max(_SUBJECT_WORDS)]
    known = _matches(vectors[subjects], vectors[[*passages[read].tolist(), *question]]).amax(2)
    having = torch.zeros(len(vectors), len(passages), device=vectors.device)
    having[passages, torch.arange(len(passages), device=vectors.device)[:, None]] = 1
    shares = [_weights(having[subjects[:, :n]], rarity[subjects[:, :n]]) * known[:, :n] for n in _SUBJECT_WORDS]
    return torch.stack([share.sum(1) for share in shares]).amax(0)
