"""The chance that a bank holds an answer, by logistic regression. `python -m benchmarks.relevance` fits it."""

import math
from typing import NamedTuple


class Signs(NamedTuple):
    """Of the passage that the reranker likes best."""

    logit: float
    # The share of the question's terms that it has, with rare ones counting most.
    coverage: float
    # The share of the question's names and numbers that it has. 1 if there are none.
    details: float


class Fit(NamedTuple):
    bias: float
    weights: Signs


ENGLISH_FIT = Fit(0.64, Signs(0.58, 0.41, 1.58))
GENERAL_FIT = Fit(1.11, Signs(1.09, 0.6, 1.8))
# A reranker takes "locker 777" for any other locker, so a question about a number that the bank lacks loses this much.
_MISSING_NUMBER_ODDS = 8.0


def relevance(signs: Signs, english: bool, misses_number: bool) -> float:
    """`english` is True if the logit is the English reranker's."""
    fit = ENGLISH_FIT if english else GENERAL_FIT
    odds = fit.bias + sum(weight * sign for weight, sign in zip(fit.weights, signs, strict=True))
    odds -= _MISSING_NUMBER_ODDS * misses_number
    return (1 + math.tanh(odds / 2)) / 2
