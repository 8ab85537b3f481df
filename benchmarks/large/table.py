"""The lines of the benchmark's Markdown table."""

import statistics
from dataclasses import dataclass

_COLUMNS = [
    "Workload",
    "Ours",
    "Peer",
    "Ratio",
    "Target",
    "Peak MiB",
    "Budget MiB",
    "Seconds",
    "Forecast",
    "Of forecast",
    "Notes",
]
HEADING = f"| {' | '.join(_COLUMNS)} |\n" + "|---" * len(_COLUMNS) + "|"


@dataclass(frozen=True)
class Measured:
    """One piece of work. llama.cpp's has no peak or forecast."""

    tokens: int
    seconds: float
    forecast: float | None = None
    peak: int | None = None
    read: int = 0
    """Counts the bytes that came from the disk, and not from the page cache."""

    @property
    def rate(self):
        return self.tokens / self.seconds


def median(turns):
    """The peak is the last turn's, which is the highest."""
    last = turns[-1]
    return Measured(last.tokens, statistics.median(turn.seconds for turn in turns), last.forecast, last.peak, last.read)


def show(*cells):
    print("|", " | ".join([*cells, *[""] * (len(_COLUMNS) - len(cells))]), "|", flush=True)


def show_rates(title, ours, peer=None, target="", budget=None, notes=""):
    """Rates are tokens a second, and the ratio is ours divided by the peer's."""
    rates = [f"{ours.rate:.4g}", *([f"{peer.rate:.4g}", f"{ours.rate / peer.rate:.2f}"] if peer else ["", ""])]
    memory = [str(ours.peak >> 20), str(budget >> 20) if budget else ""]
    if budget and ours.peak > budget:
        memory[0] += " (OVER)"
    forecast = [f"{ours.forecast:.2f}", f"{ours.seconds / ours.forecast:.2f}"] if ours.forecast else ["", ""]
    read = f"Read {ours.read / 1e9:.1f} GB from the disk. " if ours.read > 1e8 else ""
    show(title, *rates, str(target), *memory, f"{ours.seconds:.2f}", *forecast, (read + notes).strip())
