"""Lays series out on axes, for report.html to draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 440, 260
LEFT, RIGHT, TOP, BOTTOM = 56, WIDTH - 14, 10, HEIGHT - 42
Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Series:
    # The run, which gives the colour.
    run: int
    points: Points
    # line, dots, both or crosses.
    style: str = "line"


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    y_label: str
    # As (pixel, label). The series are in pixels too.
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]


def plot(title: str, x_label: str, y_label: str, series: Sequence[Series]) -> Plot | None:
    """None if there is nothing to draw. Both axes begin at zero."""
    if not (points := [point for one in series for point in one.points]):
        return None
    xs, ys = (_ticks(max(values)) for values in zip(*points, strict=True))

    def place(x: float, y: float) -> tuple[float, float]:
        return round(LEFT + (RIGHT - LEFT) * x / xs[-1], 1), round(BOTTOM - (BOTTOM - TOP) * y / ys[-1], 1)

    placed = [Series(one.run, [place(*point) for point in one.points], one.style) for one in series]
    x_ticks, y_ticks = [(place(x, 0)[0], f"{x:,g}") for x in xs], [(place(0, y)[1], f"{y:,g}") for y in ys]
    return Plot(title, x_label, y_label, x_ticks, y_ticks, placed)


def _ticks(highest: float) -> list[float]:
    highest = highest if highest > 0 else 1
    unit = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if highest <= 5 * unit * factor)
    return [step * index for index in range(math.ceil(highest / step) + 1)]
