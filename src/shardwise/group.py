"""The processes that share a job. With one process, every operation is trivial."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from operator import length_hint
from typing import Any, TypeVar

from torch import distributed

Value = TypeVar("Value")

_BETWEEN_EXCHANGES = 64


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    handle: Any = None
    """A process group on the host, for small Python values. None if no other process is running."""
    local_rank: int = 0
    local_size: int = 1
    """The processes on this machine."""
    launcher_bytes: int = 0
    """Host memory that the process which started them holds."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, in rank order, on every process."""
        values = [value] * self.size
        if self.handle is not None:
            distributed.all_gather_object(values, value, group=self.handle)
        return values

    def any(self, condition: bool) -> bool:
        return any(self.gather(condition))

    def from_leader(self, value: Value) -> Value:
        return self.gather(value if self.leads else None)[0]  # type: ignore[return-value]

    def wait(self) -> None:
        self.gather(None)

    def share(self, items: Iterable[Value], run: int = 1) -> Iterator[Value]:
        """This process's items. They are dealt out in turn, `run` neighbours at a time if there are enough for all."""
        run = max(min(run, length_hint(items) // self.size), 1)
        return (item for index, item in enumerate(items) if index // run % self.size == self.rank)

    def pooled(self, results: Iterable[Value]) -> Iterator[Value]:
        """Every process's results, on every process, soon after they come."""
        mine = iter(results)
        if self.handle is None:
            yield from mine
        while any(parts := self.gather(list(islice(mine, _BETWEEN_EXCHANGES)))):
            yield from chain.from_iterable(parts)
