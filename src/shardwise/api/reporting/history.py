"""A run's metrics, downsampled as they arrive, so that a long run takes no more memory than a short one."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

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


class History:
    def __init__(self) -> None:
        self.curves = defaultdict[str, Curve](Curve)
        self.latest: dict[str, Any] = {}
        self.tokens, self.seconds = 0, 0.0

    def add(self, line: Mapping[str, Any]) -> None:
        self.latest |= line
        self.tokens, self.seconds = self.tokens + line.get("tokens", 0), self.seconds + line.get("seconds", 0)
        speed = {"speed": line["tokens"] / line["seconds"]} if line.get("seconds") else {}
        for name, value in {**line, **speed}.items():
            self.curves[name].add(line["step"], value)
