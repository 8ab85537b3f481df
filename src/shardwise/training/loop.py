"""The training loop. It is the same for every layout and any number of processes."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from shardwise.data.mixing import Mixture, shuffled
from shardwise.errors import ShardwiseError
from shardwise.group import Group
from shardwise.options.training import TrainOptions
from shardwise.progress import progress
from shardwise.training.interfaces import Engine, Position
from shardwise.training.metrics import Line, Record
from shardwise.training.saving import Saver
from shardwise.training.schedule import learning_rates, total_steps
from shardwise.training.signals import stop_requests

logger = logging.getLogger(__name__)


@contextmanager
def _naming(step: int) -> Iterator[None]:
    try:
        yield
    except ShardwiseError as error:
        raise ShardwiseError(f"Training stopped at step {step}: {error}") from error


@dataclass(frozen=True)
class Loop:
    engine: Engine
    mixture: Mixture
    encoder_decoder: bool
    evaluate: Callable[[], dict[str, float]] | None
    saver: Saver
    record: Record
    options: TrainOptions
    group: Group

    def run(self, position: Position) -> None:
        options = self.options
        total = total_steps(options, self.mixture.steps_in_epoch)
        rate = learning_rates(options, total)
        untrained = self._evaluated(position).best_loss if options.eval_on_start and position.step == 0 else None
        with stop_requests() as stop, progress("Steps", total, position.step) as advance:
            for step in range(position.step + 1, total + 1):
                line = self._step(step, rate(step - 1))
                self.record(line)
                advance(1, f"loss {line['loss']:.3f}")
                position = replace(position, step=step)
                if step == total or (options.eval_steps and step % options.eval_steps == 0):
                    position = self._evaluated(position)
                stopping = self.group.any(stop.is_set()) and step < total
                due = options.save_steps and (step % options.save_steps == 0 or step == total)
                if due or stopping or position.best_step == step or step == total:
                    with _naming(step):  # so that ruined weights never replace a checkpoint, or become the model
                        self.engine.check(self.mixture.batch(step - 1)[0][1])
                if due or stopping or position.best_step == step:
                    self.saver.checkpoint(self.engine, position)
                if stopping:
                    raise KeyboardInterrupt(f"Stopped after step {step}, which is saved. Continue with --resume.")
            if untrained is not None and position.best_loss is not None and untrained < position.best_loss:
                logger.warning("No trained step is better than the start. Try a lower --learning-rate.")
            self.saver.result(self.engine, position)

    def _step(self, step: int, learning_rate: float) -> Line:
        started, group = time.perf_counter(), self.group
        batch = self.mixture.batch(step - 1)
        tokens = Counter[str]()
        for source, example in batch:
            tokens[source] += example.targets(self.encoder_decoder)
        mine = list(group.share(sorted(batch, key=lambda item: -item[1].length(self.encoder_decoder))))
        with _naming(step), self.engine.seeded(shuffled(step, 2**32, (self.options.seed, group.rank))):
            logprobs, norm = self.engine.step([example for _, example in mine], tokens.total(), learning_rate)
        losses = dict.fromkeys(sorted(tokens), 0.0)
        for part in group.gather([(source, logprob) for (source, _), logprob in zip(mine, logprobs, strict=True)]):
            for source, logprob in part:
                losses[source] -= logprob
        line = {
            "step": step,
            "loss": sum(losses.values()) / tokens.total(),
            "learning_rate": learning_rate,
            "grad_norm": norm,
            "tokens": tokens.total(),
            "seconds": time.perf_counter() - started,
        }
        if self.options.router_aux_loss_coef:
            line["aux_loss"] = sum(group.gather(self.engine.balance)) / tokens.total()
        several = len(self.mixture.sources) > 1
        return line | {f"train_{source}_loss": loss / tokens[source] for source, loss in losses.items() if several}

    def _evaluated(self, position: Position) -> Position:
        if self.evaluate is None:
            return position
        with _naming(position.step):
            losses = self.evaluate()
        self.record({"step": position.step, **losses})
        loss = losses["eval_loss"]
        logger.info("Step %d: evaluation loss %.4f.", position.step, loss)
        if self.options.load_best_model_at_end and (position.best_loss is None or loss < position.best_loss):
            return replace(position, best_step=position.step, best_loss=loss)
        return position
