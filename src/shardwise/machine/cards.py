"""Accelerators by name, with their makers' published figures, for planning on a machine that is not this one."""

import re
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

from shardwise.errors import ShardwiseError
from shardwise.sizes import GIB, parse_size

_DRIVER = GIB  # of a card's memory, which PyTorch never gets
_MOST_ACCELERATORS = 64
NODE, NETWORK = 8, 100
"""A machine is taken to hold this many cards, and to reach the others at this many Gb/s."""


@dataclass(frozen=True)
class Card:
    gibibytes: float
    bandwidth: float
    """Its memory delivers this many GB/s."""
    half_precision: float
    """It computes this many dense TFLOP/s, with sums in float32."""
    float32: float
    link: float
    """It receives this many GB/s from the host."""
    bfloat16: bool = True
    nvlink: float = 0
    """It sends this many GB/s to the other cards, each way. Without it they talk over the host's link."""

    @property
    def usable_bytes(self) -> int:
        size = round(self.gibibytes * GIB)
        return size - min(_DRIVER, size // 8)


_FIGURES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
CARDS = {name: Card(**figures) for name, figures in _FIGURES.items()}
UNNAMED = "A100-40GB"
"""A card that is given only by its size is taken to be as fast as this, without NVLink."""


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|[\s_-]", "", name.lower())


_BY_NAME = {_plain(name): card for name, card in {**CARDS, "A100-80GB": CARDS["A100"]}.items()}


def cards_in(hardware: str | None) -> tuple[Card, ...]:
    cards: list[Card] = []
    for part in re.split(r"[,+]", hardware) if hardware is not None else ():
        match = re.fullmatch(r"\s*(?:([1-9]\d?)\s*[x*\u00d7])?\s*(.*?)\s*", part, re.IGNORECASE | re.DOTALL)
        assert match is not None
        card = _BY_NAME.get(_plain(match[2]))
        if re.fullmatch(r"[\d.]+\s*[GMT]i?B?", match[2], re.IGNORECASE):
            card = replace(CARDS[UNNAMED], gibibytes=parse_size(match[2]) / GIB, nvlink=0)
        if card is None or len(cards) + int(match[1] or 1) > _MOST_ACCELERATORS:
            raise ShardwiseError(
                f"--hardware cannot be '{hardware}'. Write it as 8x40GiB or 2xRTX4090, for up to {_MOST_ACCELERATORS} "
                f"accelerators.\nThe known cards are {', '.join(CARDS)}."
            )
        cards += [card] * int(match[1] or 1)
    return tuple(cards)
