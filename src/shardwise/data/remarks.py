"""Collects what a user should know about how a source was read, such as the keys that had no effect."""

import logging
from collections.abc import Iterable, Sized
from dataclasses import dataclass, field
from typing import Any

from shardwise.errors import printable, some_of

logger = logging.getLogger(__name__)

_MOST_KEYS = 100
# Keys that change what a row means. Each group gets a note of its own, with the reason.
_REASONS = {
    ("tools", "functions"): "Only a chat has tools. Write the row as messages",
    ("chosen", "rejected"): "Preferences are learned with --objective dpo",
    ("reasoning_content", "reasoning", "thinking"): "Only an assistant's message has reasoning",
    ("label", "kto_tag"): "Only true or false has an effect, and only on a reply to learn",
    ("weight", "loss_weight"): "Only 0 or 1 has an effect, and only on a reply to learn",
}
_REASON_OF = {key: reason for keys, reason in _REASONS.items() for key in keys}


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
    _unused: dict[str, str | None] = field(default_factory=dict)
    _notes: dict[str, str] = field(default_factory=dict)
    _logged: set[str] = field(default_factory=set)

    def unused(self, items: Iterable[tuple[object, Any]], owner: str = "") -> None:
        """Records keys that have no effect. `owner` says whose they are, as in "a message's "."""
        for key, value in items:
            reason = _REASON_OF.get(plain(key))
            if not is_empty(value) and len(self._unused) < _MOST_KEYS * (2 if reason else 1):
                self._unused[f"{owner}{str(key)[:60]!r}"] = reason

    def note(self, topic: str, text: str) -> None:
        """Only the first note on each topic is kept."""
        self._notes.setdefault(topic, text)

    def lines(self) -> list[str]:
        by_reason: dict[str | None, list[str]] = {}
        for name, reason in self._unused.items():
            by_reason.setdefault(reason, []).append(name)
        others = by_reason.pop(None, [])
        lines = [f"Not used: {some_of(names, 8)}. {reason}." for reason, names in by_reason.items()]
        if others:
            lines.append(f"These keys are not used: {some_of(others, 20)}.")
        if self.rejected_replies:
            lines.append(f"Replies with label: false, left out of the loss: {self.rejected_replies:,}.")
        return [printable(line) for line in (*lines, *self._notes.values())]

    def log(self, name: str) -> None:
        """Warns of whatever has not been logged yet."""
        if new := [line for line in self.lines() if line not in self._logged]:
            self._logged.update(new)
            text = "\n".join(new)
            logger.warning("%s", text if text.startswith(name) else f"{printable(name)}: {text}")
