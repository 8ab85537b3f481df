"""Runs the training loop, for every objective, layout and number of processes."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch
from transformers import get_scheduler

from shardwise.data.dataset import Dataset
from shardwise.data.mixing import Mixture, shuffled
from shardwise.errors import ShardwiseError, some_of
from shardwise.machine.signals import stop_requests
from shardwise.machine.user_code import UserCodeFailed, raise_on_all
from shardwise.options.training import OptimizerOptions
from shardwise.progress import progress
from shardwise.tasks.training.metrics import ANSWERS_FILE, COMPLETIONS_FILE, Line, MetricsLog
from shardwise.tasks.training.objectives.base import Objective, Outcome, Totals
from shardwise.tasks.training.saving import Saver, TrainerState

logger = logging.getLogger(__name__)

_SHOWN = 2  # examples of each step whose completions are kept
_ANSWERS_SHOWN, _QUESTIONS_AT_HAND = 4, 256
_TOKENS_AT_HAND = 1 << 16  # of held-out data, on each process
_IN_PROGRESS = ("loss", "reward", "reward_accuracy")


def _learning_rates(options: OptimizerOptions, total: int) -> Callable[[int], float]:
    """transformers' schedule, as a function of the steps already taken."""
    peak, kind = options.learning_rate or 0.0, options.lr_scheduler_type
    kind = "constant_with_warmup" if kind == "constant" else kind
    stand_in = torch.optim.SGD([torch.zeros(())], lr=max(peak, 1e-6))
    warmup = options.warmup_steps or math.ceil(total * options.warmup_ratio)
    factor = get_scheduler(kind, stand_in, warmup, total).lr_lambdas[0]
    return lambda done: peak * float(factor(done))


def mix_of(held_out: Sequence[Dataset], mixture: Mixture) -> dict[str, float]:
    """Says by a source's name how many times each of its examples counts, for evaluation to follow --data-weights.

    A held-out source stands for the training source of its name, or else for the one in its place if there are as
    many of each. Those sources divide their examples' total count by the weights. The examples of others count once.
    """
    if not mixture.weights or len(held_out) < 2:
        return {}
    names = [source.name for source in mixture.sources]
    moved = [source.name for source, name in zip(held_out, names, strict=False) if source.name != name]
    if len(held_out) == len(names) and moved and not any(name in names for name in moved):
        logger.info("eval_loss weighs the sources of --eval-data by --data-weights, in their order.")
        names = [source.name for source in held_out]
    weights = dict(zip(names, mixture.weights, strict=True))
    sizes = {source.name: len(source.examples) for source in held_out if source.name in weights}
    if others := [source.name for source in held_out if source.name not in weights]:
        note = "--data-weights has no weight for %s, so eval_loss counts each example there once."
        logger.info(note, some_of(others))
    total = sum(weights[name] for name in sizes)
    return {name: weights[name] / total * sum(sizes.values()) / size for name, size in sizes.items()}


@contextmanager
def _naming(step: int) -> Iterator[None]:
    try:
        yield
    except UserCodeFailed:
        raise
    except ShardwiseError as error:
        raise ShardwiseError(f"Training stopped at step {step}: {error}") from error


class Loop:
    def __init__(self, objective: Objective, saver: Saver, metrics_log: MetricsLog) -> None:
        self.trainer, self.objective, self.saver, self.metrics_log = saver.trainer, objective, saver, metrics_log
        self.options, self.mixture, self.group = objective.run.options, objective.run.mixture, objective.run.group
        self._mix = mix_of(objective.run.held_out, self.mixture)

    def run(self, position: TrainerState) -> None:
        options, total = self.options, self.objective.run.steps.stop
        self.saver.prune(position)  # a kill may have come between saving a checkpoint and removing an older one
        rate, untrained = _learning_rates(options, total), None
        with stop_requests() as stop, progress("Steps", total, position.step) as advance:
            try:
                if options.eval_on_start and position.step == 0:
                    untrained = self._evaluated(position).best_loss
                elif position.step == 0 and options.metric:  # for the report, and so that a bad metric fails early
                    self._scores(0, _ANSWERS_SHOWN)
                if position.evaluation_due:
                    position = self._evaluated(position)
                ended = self._out_of_patience(position) or self._asked_to_end()
                while position.step < total and not ended:
                    line = self._step(step := position.step + 1, rate(position.step))
                    due = step == total or bool(options.eval_steps and step % options.eval_steps == 0)
                    position = replace(position, step=step, evaluation_due=due)
                    self.metrics_log.record(line)
                    advance(1, ", ".join(f"{name} {line[name]:.3f}" for name in _IN_PROGRESS if name in line))
                    ended = self._asked_to_end() or position.step == total
                    if ended or due:
                        position = self._evaluated(position)
                        ended |= self._asked_to_end() or self._out_of_patience(position)
                    self._save(position, ended=ended, stopping=self.group.any(stop.is_set()) and not ended)
            except UserCodeFailed as error:
                self._save(position, ended=False, stopping=False, failed=True)
                raise ShardwiseError(
                    f"Training stopped after step {position.step}, which is saved: {error}\n"
                    "Correct that, and continue with --resume."
                ) from error
            if untrained is not None and position.best_loss is not None and untrained < position.best_loss:
                logger.warning("No trained step is better than the start. Try a lower --learning-rate.")
            self.saver.result(position)

    def _asked_to_end(self) -> bool:
        raise_on_all(self.metrics_log.failure, self.group)
        return self.group.broadcast(self.metrics_log.wants_end)

    def _save(self, position: TrainerState, *, ended: bool, stopping: bool, failed: bool = False) -> None:
        step, every = position.step, self.options.save_steps
        due = stopping or failed or position.best_step == step or (every and (step % every == 0 or ended))
        if due or ended:
            with _naming(step):  # so that ruined weights never replace a checkpoint, or become the model
                self.saver.loss_in_training(step)
        if due:
            self.saver.checkpoint(position)
        if stopping:
            raise KeyboardInterrupt(f"Stopped after step {step}, which is saved. Continue with --resume.")

    def _step(self, step: int, learning_rate: float) -> Line:
        started, group, seed = time.perf_counter(), self.group, self.options.seed
        batch, encoder_decoder = self.mixture.batch(step - 1), self.objective.run.encoder_decoder
        mine = list(group.share(sorted(range(len(batch)), key=lambda at: -batch[at][1].length(encoder_decoder))))
        with _naming(step):
            prepared = self.objective.prepare_batch(
                [batch[at][1] for at in mine], [shuffled(at, 2**62, (seed, step)) for at in mine]
            )
            with self.trainer.seeded(shuffled(step, 2**32, (seed, group.rank))):
                divisor = sum(group.all_gather(prepared.normalizer))
                scores, norm = self.trainer.step(prepared.sequences, divisor, learning_rate, prepared.criterion)
        outcomes = dict(chain.from_iterable(group.all_gather(list(zip(mine, prepared.outcomes(scores), strict=True)))))
        for shown in filter(None, (outcomes[at].shown for at in range(len(batch))[:_SHOWN])):
            self.metrics_log.keep(COMPLETIONS_FILE, {"step": step, **shown})
        totals = Totals(outcomes.values())
        line = {
            "step": step,
            **totals.metrics,
            "learning_rate": learning_rate,
            "grad_norm": norm,
            "tokens": totals.tokens,
            "seconds": time.perf_counter() - started,
        }
        if self.options.router_aux_loss_coef:
            line["aux_loss"] = sum(group.all_gather(self.trainer.balance)) / divisor
        for source in sorted({source for source, _ in batch}) if len(self.mixture.sources) > 1 else ():
            own = Totals(each for at, each in outcomes.items() if batch[at][0] == source)
            line[f"train_{source}_loss"] = own.metrics["loss"]
        return line

    def _evaluated(self, position: TrainerState) -> TrainerState:
        position = replace(position, evaluation_due=False)
        if not self.objective.run.held_out:
            return position
        with _naming(position.step):
            losses, scores = self._held_out_metrics(), self._scores(position.step) if self.options.metric else {}
        found, name = losses | scores, self.options.metric_for_best_model
        self.metrics_log.record({"step": position.step, **found})
        if name not in found:
            logger.warning("Step %d has no %s, as no held-out completion was scored.", position.step, name)
            return position
        shown = (f"{key.removeprefix('eval_')} {found[key]:.4f}" for key in ("eval_loss", *scores) if key in found)
        logger.info("Step %d: evaluation %s.", position.step, ", ".join(shown))
        loss = -scores[name] if name in scores else found[name]
        if position.lowest_loss is None or loss < position.lowest_loss:
            position = replace(position, lowest_loss=loss, evaluations_since=0)
        else:
            position = replace(position, evaluations_since=position.evaluations_since + 1)
        if self.options.load_best_model_at_end and (position.best_loss is None or loss < position.best_loss):
            return replace(position, best_step=position.step, best_loss=loss)
        return position

    def _scores(self, step: int, most: int | None = None) -> dict[str, float]:
        """Answers the held-out rows greedily, and returns each metric's mean. The first rows' answers are kept."""
        run, totals = self.objective.run, Totals()
        rows: Iterator[Any] = islice(enumerate(chain(*(source.examples for source in run.metrics.sources))), most)
        with progress("Answering", most or sum(len(source.examples) for source in run.metrics.sources)) as advance:
            while batch := list(islice(rows, _QUESTIONS_AT_HAND * run.group.size)):
                mine = dict(run.group.share(batch))
                samples = run.sampler(greedy=True)(list(mine.values()), list(mine))
                answers = [sample.answering(each) for each, (sample,) in zip(mine.values(), samples, strict=True)]
                scored = list(zip(mine, answers, run.metrics(answers, run.group), strict=True))
                for at, (row, answer, _), found in sorted(chain.from_iterable(run.group.all_gather(scored))):
                    scores = dict(zip(run.metrics.keys, found, strict=True))
                    totals.add(Outcome(0, 0, 0, {key: [x] for key, x in scores.items() if x is not None}))
                    if at < _ANSWERS_SHOWN:
                        shown = {"prompt": row["prompts"], "reference": row["reference"], "answer": answer}
                        self.metrics_log.keep(ANSWERS_FILE, {"step": step, "row": at + 1, **shown, "scores": scores})
                advance(len(batch), "")
        return totals.metrics

    def _held_out_metrics(self) -> dict[str, float]:
        """Every evaluation uses the same seeds."""
        objective, options, group, sources = self.objective, self.options, self.group, self.objective.run.held_out
        if options.samples or options.needs.frozen == "teacher":
            size = min(options.batch_size, self.mixture.size)  # the plan has room for one step's samples or states
        else:
            size = group.size * max(_TOKENS_AT_HAND // max(source.examples.longest for source in sources), 1)
        overall, each = Totals(), {source.name: Totals() for source in sources}
        with progress("Evaluating", sum(len(source.examples) for source in sources)) as advance:
            for source, places in objective.run.held_out_batches(size):
                mine = list(group.share(places))
                before = sum(len(other.examples) for other in sources[: list(each).index(source.name)])
                seeds = [shuffled(before + at, 2**62, (options.seed, "held out")) for at in mine]
                outcomes = objective.held_out(self.trainer.runner, [source.examples[at] for at in mine], seeds)
                for outcome in chain.from_iterable(group.all_gather(outcomes)):
                    overall.add(outcome, self._mix.get(source.name, 1))
                    each[source.name].add(outcome)
                advance(len(places), source.name)
        losses = {f"{name}_loss": totals.metrics["loss"] for name, totals in each.items() if "loss" in totals.metrics}
        return {f"eval_{name}": value for name, value in (overall.metrics | losses).items()}

    def _out_of_patience(self, position: TrainerState) -> bool:
        patience = self.options.early_stopping_patience
        if ended := patience is not None and position.evaluations_since >= patience:
            logger.info("Ending early, as %d evaluations in a row have not been better.", patience)
        return ended
