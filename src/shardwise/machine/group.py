"""The processes that share a job. With one process, every operation is trivial."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from operator import length_hint
from typing import Any, TypeVar

from torch import distributed

from shardwise.errors import ShardwiseError

Value = TypeVar("Value")

_SECONDS_BETWEEN_EXCHANGES = 0.05


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    handle: Any = None
    """Holds a process group on the host, for small Python values. None if no other process is running."""
    local_rank: int = 0
    local_size: int = 1
    """Counts the processes on this machine."""
    launcher_bytes: int = 0
    """Counts host memory that the process which started them holds."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: Value) -> list[Value]:
        """Returns every process's value, in rank order, on every process."""
        values = [value] * self.size
        if self.handle is not None:
            distributed.all_gather_object(values, value, group=self.handle)
        return values

    def any(self, condition: bool) -> bool:
        return any(self.all_gather(condition))

    def broadcast(self, value: Value) -> Value:
        return self.all_gather(value if self.leads else None)[0]  # type: ignore[return-value]

    def check_same(self, facts: Mapping[str, object], remedy: str) -> None:
        """Raises on every process unless all give the same facts."""
        first, *others = self.all_gather(facts)
        for rank, theirs in enumerate(others, 1):
            for name in {**first, **theirs}:
                if first.get(name) != theirs.get(name):
                    values = f"{first.get(name)} on rank 0, and {theirs.get(name)} on rank {rank}"
                    raise ShardwiseError(f"The processes differ in their {name}: {values}.\n{remedy}")

    def barrier(self) -> None:
        self.all_gather(None)

    def share(self, items: Iterable[Value], run: int = 1) -> Iterator[Value]:
        """Yields this process's items. They are dealt in turn, `run` neighbours at a time if there are enough."""
        run = max(min(run, length_hint(items) // self.size), 1)
        return (item for index, item in enumerate(items) if index // run % self.size == self.rank)

    def pooled(self, passes: Iterable[Iterable[Value]], lead: float = math.inf) -> Iterator[Value]:
        """Yields every process's results, on every process, within a pass or two of when they are found.

        `passes` gives this process's results a pass at a time. A thread exchanges them meanwhile, so a process waits
        for the others only when it has ended, or is more than `lead` results ahead of the slowest.
        """
        mine = iter(passes)
        if self.handle is None:
            yield from chain.from_iterable(mine)
            return
        exchanger, unsent = ThreadPoolExecutor(1), list[Value]()
        sent, ended, ahead = 0, False, False
        try:
            while True:
                sent += len(unsent)
                exchange, unsent = exchanger.submit(self.all_gather, (unsent, None if ended else sent)), []
                due = time.monotonic() + _SECONDS_BETWEEN_EXCHANGES
                while not (ended or ahead or (exchange.done() and time.monotonic() > due)):
                    results = next(mine, None)
                    ended, found = results is None, list(results or ())
                    unsent += found
                    yield from found
                parts = exchange.result()
                yield from (result for rank, (part, _) in enumerate(parts) if rank != self.rank for result in part)
                if not (counts := [count for _, count in parts if count is not None]):
                    return
                ahead = sent > min(counts) + lead
        finally:
            exchanger.shutdown(wait=False)


def in_order(results: Iterable[tuple[int, Value]], first: int = 0) -> Iterator[Value]:
    """Gives each numbered result as soon as all those before it have come."""
    waiting, due = {}, first
    for index, result in results:
        waiting[index] = result
        while due in waiting:
            yield waiting.pop(due)
            due += 1
