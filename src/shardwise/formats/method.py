"""What a checkpoint's `quantization_config` stands for. Each `quant_method` has a subclass."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Any

from shardwise.weights.sources import TensorSource

Settings = Mapping[str, Any]
Tensors = dict[str, TensorSource]


class Unsupported(ValueError):
    """A variant of a format that is well formed, and that cannot be read. Its text is the variant's name."""


@dataclass(frozen=True)
class Layer:
    """A matrix, or a stack of experts, that a format may have quantised."""

    names: tuple[str, ...]
    """What a config may call its module."""
    kind: str
    """linear, head, embedding or experts."""
    shape: tuple[int, int]
    """[out, in], and for experts that of one."""

    def is_listed(self, patterns: Iterable[str] | None) -> bool:
        """In a list such as `modules_to_not_convert`, whose entries are whole parts of names, or patterns for those."""
        wholes = (rf"(^|\.)({pattern.strip('.')})(\.|$)" for pattern in patterns or ())
        return any(re.search(whole, name) for whole in wholes for name in self.names)


class Method(ABC):
    """Its constructor takes the settings, and raises `Unsupported` for a variant that it cannot read."""

    name: str
    endings: Mapping[str, str] = {}
    """A key with one of these endings marks a matrix, whose own key has the second ending in its place."""
    rounds_activations = False
    rounds_cache = False
    """Whether the checkpoint asks for these as well. Only its weights' quantisation is applied."""

    @property
    def not_applied(self) -> str | None:
        """What the checkpoint quantises besides its weights."""
        return " and ".join(compress(("activations", "KV cache"), (self.rounds_activations, self.rounds_cache))) or None

    def weight_key(self, key: str, source: TensorSource) -> str | None:
        """If this tensor marks a matrix, the key that the matrix would have unquantised."""
        return next((key.removesuffix(mark) + own for mark, own in self.endings.items() if key.endswith(mark)), None)

    @abstractmethod
    def read(self, key: str, tensors: Tensors) -> TensorSource:
        """The matrix for that key. Its parts are taken out of `tensors`, and a bad one is a KeyError or ValueError."""

    @abstractmethod
    def declared(self, layer: Layer) -> TensorSource | None:
        """What `read` would give for this layer, without the numbers. None if the config leaves it unquantised."""


def whole_number(value: Any, what: str) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"its {what} is {value!r}")
    return value
