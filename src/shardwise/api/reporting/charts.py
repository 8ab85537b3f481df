"""The geometry of a line chart: axes that cover its curves, with ticks at round numbers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardwise.api.reporting.history import Curve, Point


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[float]

    @classmethod
    def over(cls, values: Sequence[float], least_step: float = 0.0) -> "Axis":
        low, high = min(values), max(values)
        if high - low <= 1e-6 * abs(high):
            low, high = (0.0, 2 * high) if high > 0 else (low - 1, high + 1)
        rough = max((high - low) / 5, least_step)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        ticks = [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
        return cls(ticks[0], ticks[-1], ticks)

    def percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


@dataclass(frozen=True)
class Chart:
    title: str
    curves: Mapping[str, Sequence[Point]]
    x: Axis
    y: Axis


def chart(title: str, curves: Mapping[str, Curve]) -> Chart | None:
    """Returns None if there is nothing to draw."""
    drawn = {name: curve.points for name, curve in curves.items() if curve.points}
    if not drawn:
        return None
    steps, values = zip(*(point for points in drawn.values() for point in points), strict=True)
    return Chart(title, drawn, Axis.over([0, *steps], least_step=1), Axis.over(values))
