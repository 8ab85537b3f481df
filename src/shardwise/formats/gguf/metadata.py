"""Typed access to a GGUF file's metadata, in which a damaged file may have any value or none."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from shardwise.errors import ShardwiseError

T = TypeVar("T")
_REQUIRED: Any = object()


class Metadata:
    """The keys under one prefix, such as "llama." or "tokenizer.ggml."."""

    def __init__(self, name: str, values: Mapping[str, Any], prefix: str) -> None:
        self.name, self._prefix = name, prefix
        self._values = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        self._read = set[str]()

    def get(self, key: str, kind: type[T], default: T = _REQUIRED) -> T:
        self._read.add(key)
        value = self._values.get(key, default)
        if value is _REQUIRED:
            raise self.invalid(key, "is missing")
        if kind is float and type(value) in (int, float):
            value = float(str(np.float32(value)))  # 1e-05, and not the 9.999999747e-06 that float32 has
        if not isinstance(value, kind):
            raise self.invalid(key, f"is of type {type(value).__name__}, and not {kind.__name__}")
        return value

    def size(self, key: str, default: int = _REQUIRED) -> int:
        if (value := self.get(key, int, default)) < 1:
            raise self.invalid(key, f"is {value}")
        return value

    def items(self, key: str, kind: type[T]) -> list[T]:
        values = self.get(key, list)
        if not (values and isinstance(values[0], kind)):  # an array has one type
            raise self.invalid(key, f"is not a list of {kind.__name__}")
        return values

    def by_block(self, key: str, kind: type[T]) -> list[T]:
        """For a setting that is one value, or a list of one for each block."""
        blocks = self.size("block_count")
        values = self.items(key, kind) if isinstance(self._values.get(key), list) else [self.get(key, kind)] * blocks
        if len(values) != blocks:
            raise self.invalid(key, f"has {len(values)} values for {blocks} blocks")
        return values

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def unread(self) -> list[str]:
        """The keys that have not been asked for, and are not zero or empty."""
        return [self._prefix + key for key, value in self._values.items() if value and key not in self._read]

    def invalid(self, key: str, how: str) -> ShardwiseError:
        return ShardwiseError(
            f"{self.name} is damaged, or of a variant that cannot be read: {self._prefix}{key} {how}.\n"
            "Download it again, or use the checkpoint that it was made from."
        )
