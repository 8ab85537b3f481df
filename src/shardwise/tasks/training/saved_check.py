"""Reads back what a run has saved, and compares its loss on one example with the trainer's own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from shardwise.errors import ShardwiseError
from shardwise.formats.folder import ModelFolder
from shardwise.model.lora.files import merged, read_adapter
from shardwise.model.save_dtypes import SaveDtype, saved_dtypes
from shardwise.model.spec import ModelSpec, from_folder
from shardwise.runtime.examples import IGNORED, Example
from shardwise.weights.derived import Converted

_TOKENS = 32
_TOLERANCE = 0.005  # nats a token, with float32 arithmetic on both sides
ROUNDED_TOLERANCE = 0.15
"""This tolerance is for a trainer that can compute only with half-precision weights."""


def short_example(example: Example, encoder_decoder: bool) -> Example:
    """Returns the example's beginning, with every token supervised. That takes less memory than a training pass."""
    ids = example.input_ids[:_TOKENS]
    return Example(ids, [label for label in example.labels if label != IGNORED][:_TOKENS] if encoder_decoder else ids)


@dataclass(frozen=True)
class SavedCheck:
    example: Example
    loss: Callable[[ModelSpec], float]
    """Scores the example in float32, with the model's weights streamed."""
    base: ModelSpec
    """A saved adapter is loaded onto this model."""
    trust_remote_code: bool
    is_in_training: Callable[[ModelSpec], bool]
    """Says True if it can tell without a pass that these are the weights in training."""
    tolerance: float = _TOLERANCE

    def read(self, folder: Path) -> ModelSpec:
        files = ModelFolder(str(folder))
        adapter = read_adapter(files)
        if adapter is None:
            return from_folder(files, self.trust_remote_code)
        return merged(self.base, adapter, read_once=True)

    def fault(self, folder: Path, expected: float) -> str | None:
        """Says what is wrong with a float32 model or an adapter, if anything."""
        try:
            saved = self.read(folder)
            return None if self.is_in_training(saved) else _difference(self.loss(saved), expected, self.tolerance)
        except ShardwiseError as error:
            return f"cannot be read back: {error}"

    def fault_when_rounded(self, folder: Path, expected: float, exact: ModelSpec, dtype: SaveDtype) -> str | None:
        """Checks `exact`, saved as `dtype`. Rounding may move the loss far, so it is allowed for exactly."""
        fault = self.fault(folder, expected)
        if fault is None or dtype in (None, torch.float32) or _difference(self.loss(exact), expected, self.tolerance):
            return fault
        dtypes = saved_dtypes(exact, dtype)
        rounded = {source: Converted(source, dtypes[source], name) for name, source in exact.sources.items()}
        sources = {name: rounded[source] for name, source in exact.sources.items()}
        return self.fault(folder, self.loss(replace(exact, sources=sources)))


def _difference(found: float, expected: float, tolerance: float) -> str | None:
    if abs(found - expected) <= tolerance:
        return None
    return f"has a loss of {found:.4f} on a training example, where the weights in training have {expected:.4f}."
