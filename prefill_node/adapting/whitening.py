"""Fits one layer's matrix in closed form.

Hidden states are dominated by a few directions that all text shares. Whitening evens those out, and
what is left of a chunk's mean is mostly its rare words, which is what a question has in common with it.
"""

import torch
from torch import Tensor

from prefill_node.adapting.sample import Sample

# Added to each variance, as a share of their mean, so that directions the sample barely uses don't blow up.
_SHRINKAGE = 0.1
# Against the tokens' variance: that of whole chunks, which is what words that come together add, such as the pieces
# of a foreign word; and that of questions, whose "who" and "?" are rare in documents and yet tell nothing.
_CHUNK_WEIGHT = 0.5
_QUESTION_WEIGHT = 0.15


def whitening(covariance: Tensor) -> Tensor:
    """Its columns go from the direction of least variance to that of most."""
    variances, directions = torch.linalg.eigh(covariance)
    matrix: Tensor = directions / (variances + _SHRINKAGE * variances.mean()).clamp_min(1e-12).sqrt()
    return matrix


def fit(sample: Sample, layer: int, passages: int, questions: list[int], heads: int, head_dim: int) -> Tensor:
    """[hidden, heads, head size], from the sample's first so many passages and those of its questions."""
    mean = sample.sums[layer] / sample.tokens
    covariance = sample.products[layer] / sample.tokens - torch.outer(mean, mean)
    total, chunks = covariance.trace(), sample.chunks(layer, passages)
    # A few chunks would only describe themselves.
    chunk_weight = _CHUNK_WEIGHT * len(chunks) / (len(chunks) + len(mean))
    for states, weight in ((chunks, chunk_weight), (sample.questions(layer)[questions], _QUESTION_WEIGHT)):
        offsets = states.cpu().double() - mean
        covariance += offsets.T @ offsets * (weight * total / offsets.square().sum().clamp_min(1e-12))
    matrix = whitening(covariance)[:, -heads * head_dim :]
    # Projecting the mean out centres the states without needing a bias.
    common = torch.nn.functional.normalize(mean @ matrix, dim=0)
    matrix = matrix - torch.outer(matrix @ common, common)
    return matrix.view(-1, head_dim, heads).transpose(1, 2).to(chunks)
