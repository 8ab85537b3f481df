"""Collects what a user should know about how a source was read, such as the keys that had no effect."""

import logging
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

from shardwise.errors import printable, some_of

logger = logging.getLogger(__name__)

_MOST_KEYS = 100


def plain(key: object) -> str:
    """Returns the spelling under which keys are compared."""
    return str(key).strip().lower()


def is_empty(value: Any) -> bool:
    if isinstance(value, float):
        return value != value  # NaN is pandas' empty cell
    return value is None or (isinstance(value, Sized) and getattr(value, "ndim", 1) > 0 and not len(value))


@dataclass
class Remarks:
    rejected_replies: int = 0
    """Counts messages with `label: false`, which stay in their chat and get no loss."""
    _unused: dict[str, None] = field(default_factory=dict)
    _notes: dict[str, str] = field(default_factory=dict)
    _logged: set[str] = field(default_factory=set)

    def unused(self, items: Iterable[tuple[object, Any]], owner: str = "", besides: Sequence[object] = ()) -> None:
        """Records keys that have no effect, `besides` some. `owner` says whose they are, as in "a message's "."""
        for key, value in items:
            if key not in besides and not is_empty(value) and len(self._unused) < _MOST_KEYS:
                self._unused[f"{owner}{str(key)[:60]!r}"] = None

    def note(self, topic: str, text: str) -> None:
        """Only the first note on each topic is kept."""
        self._notes.setdefault(topic, text)

    def lines(self) -> list[str]:
        lines = [f"These keys are not used: {some_of(self._unused, _MOST_KEYS)}."] if self._unused else []
        if self.rejected_replies:
            lines.append(f"Replies with label: false, left out of the loss: {self.rejected_replies:,}.")
        return [printable(line) for line in (*lines, *self._notes.values())]

    def log(self, name: str) -> None:
        """Warns of whatever has not been logged yet."""
        if new := [line for line in self.lines() if line not in self._logged]:
            self._logged.update(new)
            text = "\n".join(new)
            logger.warning("%s", text if text.startswith(name) else f"{printable(name)}: {text}")
