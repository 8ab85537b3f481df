"""Reads back what a run has saved, and compares its loss on one example with the trainer's own.

The saved model is streamed, in the memory that the training passes have just given up.
"""

from dataclasses import replace
from pathlib import Path

import torch

from shardwise.api.train_setup import TrainingSetup
from shardwise.errors import ShardwiseError
from shardwise.formats.folder import ModelFolder
from shardwise.layouts.apply import LoadedModel
from shardwise.machine.allocator import tune_allocator
from shardwise.model.export.rounding import report_merge
from shardwise.model.lora.files import merged, read_adapter
from shardwise.model.quantise import format_in
from shardwise.model.save_dtypes import SaveDtype, saved_dtypes
from shardwise.model.spec import ModelSpec, from_folder
from shardwise.planning.plan import DISK, Place, Plan, RunSettings
from shardwise.runtime.examples import IGNORED, Example
from shardwise.runtime.layers.lazy_weight import LazyWeight
from shardwise.runtime.root import Root
from shardwise.weights.derived import Converted, PlusProduct

_TOKENS = 32
_TOLERANCE = 0.005  # nats a token, with float32 arithmetic on both sides
_ROUNDED_TOLERANCE = 0.15  # for a trainer that can compute only with half-precision weights


class ReadBack:
    def __init__(self, setup: TrainingSetup, root: Root, plan: Plan, *, rounded: bool) -> None:
        """`root` is the model in training, laid out by `plan`. A trainer may see its weights only `rounded`."""
        self._root, self._plan, self._trusts = root, plan, setup.options.trust_remote_code
        self._tolerance = _ROUNDED_TOLERANCE if rounded else _TOLERANCE
        # The base gets the quantised matrices that training holds, as quantising again would take as long as loading.
        lazy = {name: each.source for name, each in root.model.named_parameters() if isinstance(each, LazyWeight)}
        held = {name.replace(".base_layer.", "."): source for name, source in lazy.items() if source.packed_bytes}
        self._base = replace(setup.opened.spec, sources={**setup.opened.spec.sources, **held})
        first = setup.data.mixture.batch(0)[0][1].sequences[0]
        ids, targets = first.input_ids[:_TOKENS], [label for label in first.labels if label != IGNORED][:_TOKENS]
        self.example = Example(ids, targets if root.structure.is_encoder_decoder else ids)
        """A training example's beginning, with every token supervised. That takes less memory than a training pass."""

    def loss_of(self, folder: Path) -> float:
        return self._loss(self._read(folder))

    def fault(
        self, folder: Path, expected: float, exact: ModelSpec | None = None, dtype: SaveDtype = None
    ) -> str | None:
        """Says what is wrong with a saved model or adapter, if anything. A result is `exact`, saved as `dtype`."""
        try:
            if self._has_same_adapter(saved := self._read(folder)):
                return None
            found = self._loss(saved)
        except ShardwiseError as error:
            return f"cannot be read back: {error}"
        if exact and (stored := format_in(exact)):
            report_merge(f"the dequantised weights of its {stored} base", "a training example", stored, found, expected)
        # Rounding may move the loss far, so it is allowed for exactly.
        is_rounded = dtype not in (None, torch.float32) and not self._agree(found, expected)
        if exact and is_rounded and self._agree(self._loss(exact), expected):
            dtypes = saved_dtypes(exact, dtype)
            rounded = {source: Converted(source, dtypes[source], name) for name, source in exact.sources.items()}
            expected = self._loss(exact.replacing(rounded))
        if self._agree(found, expected):
            return None
        return f"has a loss of {found:.4f} on a training example, where the weights in training have {expected:.4f}."

    def _agree(self, one: float, other: float) -> bool:
        return abs(one - other) <= self._tolerance

    def _read(self, folder: Path) -> ModelSpec:
        adapter = read_adapter(files := ModelFolder(str(folder)))
        return from_folder(files, self._trusts) if adapter is None else merged(self._base, adapter, read_once=True)

    def _has_same_adapter(self, saved: ModelSpec) -> bool:
        """Compares what `saved` adds to the base with the LoRA layers in training, to spare a pass over the disk.

        It returns False if anything else is trained or differs from the base. The loss then decides.
        """
        if self._plan.settings.sharding.stage or DISK not in self._plan.device_map.values():
            return False
        trained = {name: weight for name, weight in self._root.model.named_parameters() if weight.requires_grad}
        for name, source in saved.sources.items():
            if source is self._base.sources.get(name):
                continue
            layer = name.removesuffix(".weight")
            down, up = (trained.pop(f"{layer}.lora_{half}.default.weight", None) for half in "AB")
            if down is None or up is None or not isinstance(source, PlusProduct):
                return False
            adapted = self._root.model.get_submodule(layer)
            left, right = (source.right.T, source.left.T) if adapted.fan_in_fan_out else (source.left, source.right)
            if not (left.equal(up.cpu() * adapted.scaling["default"]) and right.equal(down.cpu())):
                return False
        return not trained

    def _loss(self, spec: ModelSpec) -> float:
        """Scores the example in float32."""
        tune_allocator(release_freed=True)
        model, training = LoadedModel(spec, torch.float32, self._root.fast), self._plan
        structure = model.root.structure
        places: dict[str, Place] = {}
        for unit in structure.units:  # each on the device that has room for it, and may hold its quantised matrices
            device = training.places[unit.name].computes if unit.name in training.places else training.first_device
            places |= dict.fromkeys(unit.modules, Place(device if unit.loose else DISK, device))
        plan = replace(training, places=places, settings=RunSettings(training.settings.limit))
        try:
            with model.temporarily(plan) as runner, torch.no_grad():
                scores = runner.score([self.example])
        finally:
            tune_allocator(release_freed=training.release_freed, training=True)
        return -float(scores.logprobs[0]) / self.example.targets(structure.is_encoder_decoder)
