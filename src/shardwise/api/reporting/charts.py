"""Line charts: curves that take no more memory in a long run than in a short one, and axes with round ticks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Point = tuple[float, float]

_MOST_POINTS = 400


class Curve:
    """Each point is the mean of consecutive steps. When there are too many points, the steps in each are doubled."""

    def __init__(self) -> None:
        self._sums: list[tuple[float, float, int]] = []
        self._run = 1

    def add(self, step: float, value: float) -> None:
        if not math.isfinite(value):
            return
        steps, values, count = self._sums.pop() if self._sums and self._sums[-1][2] < self._run else (0, 0, 0)
        if len(self._sums) == _MOST_POINTS:
            pairs = zip(self._sums[::2], self._sums[1::2], strict=True)
            self._sums, self._run = [(a[0] + b[0], a[1] + b[1], a[2] + b[2]) for a, b in pairs], 2 * self._run
        self._sums.append((steps + step, values + value, count + 1))

    @property
    def points(self) -> list[Point]:
        return [(steps / count, values / count) for steps, values, count in self._sums]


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
