"""Saves checkpoints and the result. Every process takes part, and the first writes."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from shardwise.data.vocabulary import Vocabulary
from shardwise.files import atomic
from shardwise.files.checkpoint import checkpoint_path, checkpoints_in, finish_checkpoint
from shardwise.group import Group
from shardwise.model.export import write_adapter, write_model
from shardwise.options.training import RunOptions
from shardwise.training.interfaces import Engine, Position
from shardwise.training.resuming import Identity
from shardwise.training.run_folder import RunFolder
from shardwise.training.tuning import Tuning
from shardwise.weights.sources import TensorSource

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Saver:
    folder: RunFolder
    tuning: Tuning
    vocabulary: Vocabulary
    identity: Identity
    options: RunOptions
    group: Group

    def checkpoint(self, engine: Engine, position: Position) -> None:
        weights, state = engine.weights(), engine.state()

        def write() -> None:
            with atomic.new_folder(checkpoint_path(self.folder.checkpoints, position.step)) as partial:
                self.tuning.save(partial, weights)
                finish_checkpoint(partial, state, {**asdict(position), "identity": asdict(self.identity)})
            saved = checkpoints_in(self.folder.checkpoints)
            for step in list(saved)[: -self.options.save_total_limit]:
                if step != position.best_step:
                    atomic.remove(saved[step])

        engine.while_gathering(write if self.group.leads else None)

    def result(self, engine: Engine, position: Position) -> None:
        best = None
        if self.options.load_best_model_at_end and position.best_step not in (None, position.step):
            best = checkpoint_path(self.folder.checkpoints, position.best_step)
            logger.info(
                "Exporting step %d, whose evaluation loss of %.4f is the lowest.",
                position.best_step,
                position.best_loss,
            )
        trained = best or engine.weights()
        engine.while_gathering((lambda: self._write_result(trained)) if self.group.leads else None)

    def _write_result(self, trained: Mapping[str, TensorSource] | Path) -> None:
        model, adapter = self.tuning.result(trained)
        tokenizer, folder = self.vocabulary.tokenizer, self.folder.path
        if adapter is not None:
            with atomic.new_folder(folder / "adapter") as partial:
                write_adapter(partial, adapter, model.generation_config, tokenizer)
        if adapter is None or self.options.merge:
            with atomic.new_folder(folder / "model") as partial:
                write_model(partial, model, tokenizer, getattr(torch, self.options.save_dtype))
        else:
            atomic.remove(folder / "model")
