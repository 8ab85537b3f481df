"""The processes that share a job. With one process, every operation is trivial."""

from dataclasses import dataclass
from typing import Any, TypeVar

from torch import distributed

Value = TypeVar("Value")


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    handle: Any = None
    """A process group on the host, for small Python values."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, in rank order, on every process."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, group=self.handle)
        return values

    def any(self, condition: bool) -> bool:
        return any(self.gather(condition))

    def from_leader(self, value: Value) -> Value:
        return self.gather(value if self.leads else None)[0]  # type: ignore[return-value]

    def wait(self) -> None:
        self.gather(None)
