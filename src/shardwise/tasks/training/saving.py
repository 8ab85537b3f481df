"""Saves checkpoints and the result. Every rank takes part, and rank 0 writes whatever is not sharded."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

from shardwise.errors import ShardwiseError, first_line
from shardwise.formats.checkpoint import checkpoint_path, checkpoints_in, finish_checkpoint, write_manifest, write_parts
from shardwise.machine import atomic
from shardwise.machine.group import Group
from shardwise.model.export.rounding import report_rounding
from shardwise.model.export.writing import write_adapter, write_model
from shardwise.model.save_dtypes import SaveDtype, save_dtype_named
from shardwise.model.spec import ModelSpec
from shardwise.options.training import TrainOptions
from shardwise.runtime.examples import Example
from shardwise.runtime.trainer import Trainer
from shardwise.tasks.training.resuming import Identity
from shardwise.tasks.training.run_folder import RunFolder
from shardwise.tasks.training.tuning import Tuning
from shardwise.weights.open_file import closing_files_in
from shardwise.weights.sources import TensorSource

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainerState:
    """The place in the data, the learning rate and the random numbers all follow from the step."""

    step: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    """Where a metric decides which step is best, this and `lowest_loss` hold minus that metric."""
    lowest_loss: float | None = None
    """Early stopping counts the evaluations since the lowest loss."""
    evaluations_since: int = 0
    evaluation_due: bool = False
    """Whether the step's evaluation is still to come, as when a callback or a reward has stopped the run."""


class SavedCheck(Protocol):
    """Reads a saved folder back, and compares its loss on `example` with the one that is expected."""

    example: Example

    def loss_of(self, folder: Path) -> float: ...

    def fault(self, folder: Path, expected: float, exact: ModelSpec = ..., dtype: SaveDtype = ...) -> str | None: ...


class _NotShared(Exception):
    """Some process cannot see the output folder."""


@dataclass
class Saver:
    trainer: Trainer
    folder: RunFolder
    tuning: Tuning
    identity: Identity
    options: TrainOptions
    group: Group
    check: SavedCheck
    _has_saved: bool = False
    """Only the first checkpoint that this process saves is read back."""
    _latest_loss: tuple[int, float] | None = None

    def loss_in_training(self, step: int) -> float:
        """Scores the check's example once for a step, as each pass reads the whole model. Ruined weights raise."""
        if self._latest_loss is None or self._latest_loss[0] != step:
            self._latest_loss = step, self.trainer.exact_loss(self.check.example)
        return self._latest_loss[1]

    def checkpoint(self, position: TrainerState) -> None:
        path = checkpoint_path(self.folder.checkpoints, position.step)
        if self.group.broadcast(path.exists()):
            return
        expected = self.loss_in_training(position.step) if not self._has_saved else None
        record = {**asdict(position), "identity": asdict(self.identity)}
        in_parts = not self.options.lora_rank and self._saved_in_parts(path, record)
        weights, state = self.trainer.weights(), self.trainer.state()

        def write() -> str | None:
            if not in_parts:
                with atomic.new_folder(path) as partial:
                    self.tuning.save(partial, weights)
                    finish_checkpoint(partial, state, record)
            with closing_files_in(path):
                fault = None if expected is None else self.check.fault(path, expected)
            return fault and _rejected(path, fault)

        if fault := self.trainer.while_gathering(write):
            raise ShardwiseError(
                f"{fault}\nTraining has stopped, and any earlier checkpoint is kept. Check the disk, or try another "
                "--strategy, and --resume."
            )
        self._has_saved = True
        self.prune(position)

    def prune(self, position: TrainerState) -> None:
        """Removes all but the latest checkpoints and the best. A failed removal is tried again next time."""
        if not self.group.leads:
            return
        atomic.clear_leftovers(self.folder.checkpoints, "step-[0-9]*")
        for step, path in list(checkpoints_in(self.folder.checkpoints).items())[: -self.options.save_total_limit]:
            if step != position.best_step:
                try:
                    atomic.remove(path)
                except OSError as error:
                    logger.warning("The old checkpoint %s cannot be removed: %s.", path, first_line(error))

    def _saved_in_parts(self, path: Path, record: Mapping[str, Any]) -> bool:
        """Each rank writes its shard. Returns False if the trainer has no shards or the folder is not shared."""
        if (rows := self.trainer.own_rows()) is None:
            return False
        group, (weights, state) = self.group, rows
        with suppress(_NotShared), ExitStack() as stack:
            folder = Path()
            if group.leads:
                folder = stack.enter_context(atomic.new_folder(path))
                weights = {**weights, **self.tuning.save_all_but(folder, weights)}
            folder, record = group.broadcast((folder, record))
            if group.any(not (folder / "config.json").exists()):
                raise _NotShared
            with atomic.writing(path):
                checksums = write_parts(folder, group, (weights, state), record)
            parts = {name: checksum for each in group.all_gather(checksums) for name, checksum in each.items()}
            if group.leads:
                write_manifest(folder, record, parts)
            return True
        return False

    def result(self, position: TrainerState) -> None:
        """Exports the last step or the best."""
        step, best, trainer = position.step, None, self.trainer
        if self.options.load_best_model_at_end and position.best_step not in (None, position.step):
            step, best = position.best_step, checkpoint_path(self.folder.checkpoints, position.best_step)
            logger.info("Exporting step %d, whose evaluation is the best of the trained steps.", step)
        expected = trainer.while_gathering(lambda: self.check.loss_of(best)) if best else self.loss_in_training(step)
        trained = best or trainer.weights()
        if fault := trainer.while_gathering(lambda: self._write_result(trained, expected)):
            self.checkpoint(position)
            raise ShardwiseError(
                f"{fault}\nThe training is kept in {best or checkpoint_path(self.folder.checkpoints, position.step)}. "
                "Check the disk, and make the model from that folder with shardwise export."
            )
        self.folder.exported_step = step

    def _write_result(self, trained: Mapping[str, TensorSource] | Path, expected: float) -> str | None:
        """`expected` is the loss of the weights in training, or of the checkpoint that is exported."""
        model, adapter = self.tuning.result(trained)
        side_files, folder, dtype = self.tuning.side_files, self.folder.path, save_dtype_named(self.options.save_dtype)
        if adapter is not None:
            with atomic.new_folder(folder / "adapter") as partial:
                write_adapter(partial, adapter, model.generation_config, side_files)
            if fault := self.check.fault(folder / "adapter", expected):
                return _rejected(folder / "adapter", fault)
        if self.tuning.writes_model:
            with atomic.new_folder(folder / "model") as partial:
                write_model(partial, model, side_files, dtype)
                report_rounding(model, model, dtype)
            if fault := self.check.fault(folder / "model", expected, model, dtype):
                return _rejected(folder / "model", fault)
        else:
            atomic.remove(folder / "model")
        return None


def _rejected(folder: Path, fault: str) -> str:
    """Renames the folder, so that nothing loads it or resumes from it by mistake."""
    aside = folder.with_name(f"rejected-{folder.name}")
    with atomic.writing(aside):
        atomic.remove(aside)
        folder.rename(aside)
    return f"What was saved is not what was trained: {folder} {fault}\nIt has been renamed {aside.name}."
