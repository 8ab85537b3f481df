"""Refuses a plan whose working file and checkpoints have no room, or whose folder is really memory."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from shardwise.machine import disks
from shardwise.planning.plan import Plan
from shardwise.planning.planner import DoesNotFit
from shardwise.sizes import format_size


@dataclass(frozen=True)
class Saving:
    """What a run writes to its output folder."""

    checkpoints: int
    """How many it will have saved by its end, with those that it has already."""
    kept: int
    result_bytes: int
    existing_bytes: int = 0
    """Of the checkpoints in the folder, which the run keeps or replaces."""
    resumed: bool = False

    def peak_bytes(self, plan: Plan) -> int:
        """A new checkpoint is whole before the oldest is removed."""
        each = plan.disk.checkpoint_bytes
        peak = max(
            min(self.checkpoints, self.kept + 1) * each, min(self.checkpoints, self.kept) * each + self.result_bytes
        )
        # The weights that the run resumed from stay open, and so keep their space after their checkpoint is removed.
        peak += plan.disk.trained_bytes * (self.resumed and self.checkpoints > self.kept)
        return max(peak - self.existing_bytes, 0)


def with_saving(plan: Plan, saving: Saving) -> Plan:
    return replace(plan, disk=replace(plan.disk, saved_bytes=saving.peak_bytes(plan)))


def check_disk(plan: Plan, offload_folder: Path, output_folder: Path | None, processes: int = 1) -> None:
    """Each of this machine's `processes` has a working file. Without an `output_folder`, only those are checked."""
    working, saved = plan.disk.working_bytes * processes, plan.disk.saved_bytes * (output_folder is not None)
    problem = _unusable(offload_folder) if working else None
    if output_folder is None or disks.same_disk(offload_folder, output_folder):
        problem = problem or _too_small(offload_folder, working, saved)
    else:
        problem = problem or _too_small(offload_folder, working, 0) or _too_small(output_folder, 0, saved)
    if problem:
        raise DoesNotFit(problem, replace(plan, disk=replace(plan.disk, has_room=False)), ())


def _unusable(folder: Path) -> str | None:
    nearest = disks.nearest_existing(folder)
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return (
            f"The working file cannot be made in {folder}, as {nearest} is not a writable folder.\n"
            "Give another --offload-folder."
        )
    if kind := disks.memory_file_system(folder):
        return (
            f"This job offloads to {folder}, which is on {kind}. Files there are held in memory, outside the budget.\n"
            "Give a folder on a disk as --offload-folder."
        )
    return None


def _too_small(folder: Path, working: int, saved: int) -> str | None:
    if not working + saved or working + saved <= (free := disks.free_disk_space(folder)):
        return None
    parts = [f"{format_size(working)} for the working file"] * bool(working)
    parts += [f"{format_size(saved)} for checkpoints and the result"] * bool(saved)
    remedies = ["give an --offload-folder on another disk", "raise --max-memory"] * bool(working)
    remedies += ["keep fewer checkpoints (--save-total-limit 1, or --save-steps 0 for none)"] * bool(saved)
    return (
        f"This job needs {format_size(working + saved)} of disk in {folder} ({' and '.join(parts)}), and "
        f"{format_size(free)} is free.\nFree some space, or {', or '.join(remedies)}."
    )
