"""Byte counts as people write them."""

import re

from shardwise.errors import ShardwiseError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: str | int) -> int:
    """Returns bytes in `4GiB` (powers of 1024), `20GB` (powers of 1000) or a bare number."""
    match = _SIZE.fullmatch(str(size))
    if not match:
        raise ShardwiseError(f"'{size}' is not a size. Write it as 512MiB, 4GiB or 20GB.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(count: int) -> str:
    if count >= 10 * GIB:
        return f"{count / GIB:.1f} GiB"
    if count >= MIB:
        return f"{count / MIB:.0f} MiB"
    return f"{count / KIB:.0f} KiB" if count >= KIB else f"{count} bytes"


def format_duration(seconds: float) -> str:
    """Rounds to two figures, in the largest unit of which there are at least two."""
    units = {"days": 86400, "hours": 3600, "minutes": 60}
    unit, size = next(((unit, size) for unit, size in units.items() if seconds >= 2 * size), ("s", 1))
    return f"{two_figures(seconds / size)} {unit}"


def two_figures(number: float) -> str:
    rounded = float(f"{number:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:g}"
