"""Other APIs' scores run from 0 to 1."""

import math


def chance(logit: float) -> float:
    return (1 + math.tanh(logit / 2)) / 2
