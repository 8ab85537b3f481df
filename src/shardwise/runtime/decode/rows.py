"""Gives the engine its rows, over the decodings that address theirs by position."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from shardwise.runtime.runner import Runner


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]
    new_tokens: int
    rows: int = 1
    written: Sequence[int] = ()
    adapter: int = 0
    all_logits: bool = False


@dataclass(eq=False)
class Row:
    prompt: Prompt
    place: int = -1
    cached: int = 0
    length: int = 0
    unread: int = 0


class Node(NamedTuple):
    row: Row
    token: int
    path: tuple[int, ...]


class Decoding:
    used = capacity = 0

    def __init__(self, runner: Runner) -> None:
        self._runner, self._live = runner, list[Row]()
        self._inner: Any = runner.pooled_decoding()
        self._joins = self._inner is not None

    def holds(self, prompt: Prompt) -> bool:
        return not prompt.all_logits

    def admit(self, prompt: Prompt) -> Row | None:
        prompts = [*{id(row.prompt): row.prompt for row in self._live}.values(), prompt]
        if len(prompts) > self._runner.limit.prompts:
            return None
        if not self._joins and (any(not row.unread for row in self._live) or len(self._groups(prompts)) > 1):
            return None
        padded = max(len(each.ids) for each in prompts) + max(each.new_tokens for each in prompts)
        if self._live and not self._joins and padded > (self._runner.structure.context or padded):
            return None
        self._live.append(Row(prompt, unread=len(prompt.ids)))
        return self._live[-1]

    def _groups(self, prompts: Sequence[Prompt]) -> list[Any]:
        start = int(self._runner.structure.is_encoder_decoder)
        sizes = [len(each.ids) for each in prompts], [each.new_tokens + len(each.written) - start for each in prompts]
        return list(self._runner.decodings(*sizes, max(each.rows for each in prompts)))

    def read(self, rows: Sequence[Row], most: int | None = None) -> dict[Row, Tensor]:
        first = rows[0].prompt.written[0] if self._runner.structure.is_encoder_decoder else None
        read = [row for row in self._live if not row.unread]
        if self._joins:
            self._arrange(read)
        else:
            self._inner = self._groups([row.prompt for row in rows])[0][1]
        logits = self._inner.start([row.prompt.ids for row in rows], first)
        for place, row in enumerate(rows, len(read)):
            row.place, row.unread, row.length = place, 0, len(row.prompt.ids) if first is None else 1
        return dict(zip(rows, logits.split(1), strict=True))

    def _arrange(self, rows: Sequence[Row]) -> None:
        self._inner.select([row.place for row in rows])
        for place, row in enumerate(rows):
            row.place = place

    def free(self, row: Row, *, keep: bool = True) -> None:
        self._live.remove(row)

    def select(self, rows: Sequence[Row], parents: Sequence[int]) -> list[Row]:
        if list(parents) == list(range(len(rows))):
            return list(rows)
        new = [Row(rows[at].prompt, rows[at].place, length=rows[at].length) for at in parents]
        self._live = [row for row in self._live if row not in rows] + new
        return new

    def reserve(self, rows: Sequence[Row], tokens: int = 1) -> bool:
        self._arrange(rows)
        return True

    def step(self, rows: Sequence[Row], tokens: Sequence[int]) -> Tensor:
        for row in rows:
            row.length += 1
        logits: Tensor = self._inner.step(tokens)
        return logits

    def check(self, nodes: Sequence[Node]) -> Tensor:
        logits: Tensor = self._inner.check(_placed(nodes))
        return logits

    def draft(self, nodes: Sequence[Node], width: int) -> Tensor:
        logits: Tensor = self._inner.draft(_placed(nodes), width)
        return logits

    def accept(self, nodes: Sequence[Node]) -> None:
        self._inner.accept(_placed(nodes))
        for node in nodes:
            node.row.length += len(node.path)

    def close(self) -> None:
        if self._joins:
            self._inner.close()


def _placed(nodes: Sequence[Node]) -> list[Any]:
    return [node._replace(row=node.row.place) for node in nodes]  # type: ignore[arg-type]


def open_decoding(runner: Runner) -> Decoding:
    return Decoding(runner)
