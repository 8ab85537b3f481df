"""Counts the disk that training takes, and refuses a run that has no room or whose folder is really memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardwise.machine import disks
from shardwise.model.lora.adding import result_bytes
from shardwise.model.save_dtypes import SaveDtype, save_dtype_named
from shardwise.model.spec import ModelSpec
from shardwise.model.structure import Structure
from shardwise.options.training import TrainOptions
from shardwise.planning.plan import Plan
from shardwise.planning.planner import DoesNotFit
from shardwise.planning.workloads.training_costs import optimizer_bytes
from shardwise.sizes import format_size

_TOKENIZER_BYTES = 128  # for each token of the vocabulary, in each folder that has weights
_SAVING_LESS: dict[str, dict[str, Any]] = {
    "--save-total-limit 1": {"save_total_limit": 1},
    "--no-merge": {"merge": False},
    "--save-dtype float16": {"save_dtype": "float16"},
    "--save-steps 0": {"save_steps": 0},
}


@dataclass(frozen=True)
class Saving:
    """What a run writes to its output folder, on its way from step `done` to step `total`."""

    spec: ModelSpec
    structure: Structure
    options: TrainOptions
    """Their `merge` is not left to its default."""
    done: int
    total: int
    earlier_checkpoints: int = 0
    """How many the folder has that the run goes on from."""
    replaced_bytes: int = 0
    """The size of what the folder has that the run counts among its own files, or removes at its start."""

    @property
    def checkpoint_bytes(self) -> int:
        trained = (weight for weight in self.structure.weights if weight.trained)
        state = sum(optimizer_bytes(weight, self.options.optimizer) for weight in trained)
        return state + self._folder_bytes(None, model=not self.options.lora_rank)

    @property
    def peak_bytes(self) -> int:
        """The most that the run adds to the folder. A new checkpoint is whole before the oldest is removed."""
        options, count, each = self.options, self.earlier_checkpoints, self.checkpoint_bytes
        steps = set(self._every(options.save_steps)) if options.save_steps else set()
        if options.load_best_model_at_end:  # each evaluation may find a new best
            steps.update(self._every(options.eval_steps or self.total))
        count, kept = count + len(steps), options.save_total_limit + options.load_best_model_at_end
        model = bool(options.merge) or not options.lora_rank
        result = self._folder_bytes(save_dtype_named(options.save_dtype), model=model)
        return max(max(min(count, kept + 1) * each, min(count, kept) * each + result) - self.replaced_bytes, 0)

    def _folder_bytes(self, dtype: SaveDtype, *, model: bool) -> int:
        """The size of the adapter's folder, if there is one, and of the `model`'s."""
        folders = 2 if model and self.options.lora_rank else 1
        return result_bytes(self.spec, dtype, model=model) + folders * _TOKENIZER_BYTES * self.structure.vocabulary

    def _every(self, period: int) -> Iterator[int]:
        """Gives the steps to come at this period, with the last. It stops at more than the run would keep."""
        first, last = self.done // period + 1, math.ceil(self.total / period) if self.total > self.done else 0
        return (min(each * period, self.total) for each in range(first, last + 1)[: self.options.save_total_limit + 2])

    def alternatives(self) -> dict[str, int]:
        """The flags that make the run save less, each with the peak that it leaves."""
        others = {flags: replace(self, options=replace(self.options, **new)) for flags, new in _SAVING_LESS.items()}
        most = self.peak_bytes
        return {flags: peak for flags, other in others.items() if (peak := other.peak_bytes) < most}


def with_saving(plan: Plan, saving: Saving) -> Plan:
    disk = replace(plan.disk, checkpoint_bytes=saving.checkpoint_bytes, saved_bytes=saving.peak_bytes)
    return replace(plan, disk=disk)


def check_disk(plan: Plan, saving: Saving, *, saves_here: bool = True) -> None:
    """Refuses a run that has no room on this machine. The first process's machine is the one that saves."""
    offload_folder, output_folder = saving.options.working_folder, Path(saving.options.output_dir or "").expanduser()
    working, saved = plan.disk.all_working_bytes, saving.peak_bytes if saves_here else 0
    refused = replace(plan, disk=replace(plan.disk, has_room=False))
    if working and (problem := disks.unfit_for_offloading(offload_folder)):
        raise DoesNotFit(problem, refused, ())
    if working and disks.same_disk(offload_folder, output_folder):
        _check_room(refused, saving, output_folder, working, saved)
    else:
        _check_room(refused, saving, offload_folder, working, 0)
        _check_room(refused, saving, output_folder, 0, saved)


def _check_room(refused: Plan, saving: Saving, folder: Path, working: int, saved: int) -> None:
    if not working + saved or working + saved <= (free := disks.free_disk_space(folder)):
        return
    parts, remedies, smaller = [], ["Free some space"], saving.alternatives() if saved else {}
    if working:
        parts.append(f"{format_size(working)} for the working file")
        remedies += ["give an --offload-folder on another disk", "raise --max-memory"]
    if saved:
        parts.append(f"{format_size(saved)} for checkpoints and the result")
        remedies.append("give an --output-dir on another disk")
    offers = "".join(f"\nWith {flags} it needs {format_size(working + peak)}." for flags, peak in smaller.items())
    raise DoesNotFit(
        f"This job needs {format_size(working + saved)} of disk in {folder.absolute()} ({' and '.join(parts)}), and "
        f"{format_size(free)} is free.\n{', or '.join(remedies)}.{offers}",
        refused,
        tuple(flags for flags, peak in smaller.items() if working + peak <= free),
    )
