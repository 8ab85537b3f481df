"""The console for styled output: plans, progress bars and examples."""

from collections.abc import Iterable
from typing import IO

import rich.console
from rich.segment import Segment

from shardwise.errors import printable


class Console(rich.console.Console):
    """Writes escape codes for its own styles, and spells out those in the text. It reads no markup."""

    def __init__(self, stream: IO[str] | None = None) -> None:
        """Without a `stream`, it writes to whatever standard error is at the time."""
        super().__init__(file=stream, stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def render(
        self, renderable: rich.console.RenderableType, options: rich.console.ConsoleOptions | None = None
    ) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else Segment(printable(segment.text), segment.style)
