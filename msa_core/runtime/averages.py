"""An average over the last ten seconds or so, of something that is 0 between the spans that it is told of."""

import math

_WINDOW_SECONDS = 10.0


class TimeAverage:
    def __init__(self) -> None:
        self._value = 0.0
        self._moment = 0.0

    def add(self, value: float, began: float, ended: float) -> None:
        self._value = self.at(ended) + value * (1 - math.exp((began - ended) / _WINDOW_SECONDS))
        self._moment = ended

    def at(self, now: float) -> float:
        return self._value * math.exp(min(0.0, self._moment - now) / _WINDOW_SECONDS)
