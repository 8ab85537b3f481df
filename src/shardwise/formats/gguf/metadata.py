"""Typed access to a GGUF file's metadata, in which a damaged file may have any value or none."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from shardwise.errors import ShardwiseError
from shardwise.formats.gguf.source import GgufTensor

T = TypeVar("T")
REQUIRED: Any = object()


class Metadata:
    """The keys under one prefix, such as "llama." or "tokenizer.ggml.", and the file's tensors."""

    def __init__(
        self, name: str, values: Mapping[str, Any], prefix: str, tensors: Mapping[str, GgufTensor] = {}
    ) -> None:
        self.name, self._prefix, self.tensors = name, prefix, tensors
        self._values = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        self._read = set[str]()

    def get(self, key: str, kind: type[T], default: T = REQUIRED) -> T:
        self._read.add(key)
        value = self._values.get(key, default)
        if value is REQUIRED:
            raise self.invalid(key, "is missing")
        if kind is float and type(value) in (int, float):
            value = float(str(np.float32(value)))  # 1e-05, and not the 9.999999747e-06 that float32 has
        if not isinstance(value, kind):
            raise self.invalid(key, f"is of type {type(value).__name__}, and not {kind.__name__}")
        return value

    def size(self, key: str, default: int = REQUIRED) -> int:
        """A list has the size for each block, and 0 for those that lack the part."""
        is_list = isinstance(self._values.get(key), list)
        sizes = set(filter(None, self.by_block(key, int))) if is_list else {self.get(key, int, default)}
        if len(sizes) != 1 or min(sizes) < 1:
            raise self.invalid(key, f"is {self._values.get(key, default)}")
        return sizes.pop()

    @property
    def blocks(self) -> int:
        """Those at the end that only draft further tokens are left out."""
        if (count := self.get("block_count", int) - self.get("nextn_predict_layers", int, 0)) < 1:
            raise self.invalid("block_count", "leaves no block that does more than draft")
        return count

    def items(self, key: str, kind: type[T]) -> list[T]:
        values = self.get(key, list)
        if not (values and isinstance(values[0], kind)):  # an array has one type
            raise self.invalid(key, f"is not a list of {kind.__name__}")
        return values

    def by_block(self, key: str, kind: type[T]) -> list[T]:
        """For a setting that is one value, or a list of one for each block."""
        blocks = self.get("block_count", int)
        values = self.items(key, kind) if isinstance(self._values.get(key), list) else [self.get(key, kind)] * blocks
        if len(values) != blocks:
            raise self.invalid(key, f"has {len(values)} values for {blocks} blocks")
        return values[: self.blocks]

    def is_set(self, key: str) -> bool:
        return bool(self._values.get(key))

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def unread(self, but: tuple[str, ...]) -> list[str]:
        """Lists the keys that are set and have not been asked for, but for those that begin as one of `but`."""
        unread = (key for key in self._values if key not in self._read and not key.startswith(but))
        return [self._prefix + key for key in unread if self.is_set(key)]

    def invalid(self, key: str, how: str) -> ShardwiseError:
        return damaged(self.name, f"{self._prefix}{key} {how}")


def damaged(name: str, fault: str) -> ShardwiseError:
    return ShardwiseError(
        f"{name} is damaged, or of a variant that cannot be read: {fault}.\n"
        "Download a recent conversion, or use the checkpoint that it was made from."
    )
