"""`plan`: a forecast from a model's config alone, for this machine or another."""

from dataclasses import replace
from typing import Any

from shardwise.api.opening import arithmetic_dtype, open_model
from shardwise.api.train_plan import model_to_train, plan_together
from shardwise.errors import ShardwiseError
from shardwise.layouts.apply import LoadedModel
from shardwise.machine.devices import HOST
from shardwise.machine.group import Group
from shardwise.machine.host import resident_memory
from shardwise.machine.process import process_settings
from shardwise.machine.random_state import random_state_kept
from shardwise.model.lora.adding import add_lora
from shardwise.model.quantise import for_full_training
from shardwise.model.spec import ModelSpec
from shardwise.model.structure import length_limit, prompt_limit
from shardwise.options.base import parse
from shardwise.options.model import ModelOptions, spelt_out
from shardwise.options.planning import PlanOptions
from shardwise.options.training import NEEDS, TrainOptions
from shardwise.options.unused import check_plan
from shardwise.planning.disk import Saving, check_disk, with_saving
from shardwise.planning.plan import Plan
from shardwise.planning.planner import DoesNotFit
from shardwise.planning.search import fastest
from shardwise.planning.site import Site
from shardwise.planning.strategies import workload
from shardwise.planning.workloads.base import Workload
from shardwise.planning.workloads.scoring import Scoring
from shardwise.planning.workloads.speculating import Speculating
from shardwise.runtime.root import Root
from shardwise.tasks.training.tuning import frozen_weights, writes_model

_USUAL_LENGTH = 1024
_TOKENIZER_BYTES = 1024  # for each token in the vocabulary; a real run has one in memory


def plan(model: Any, **options: Any) -> Plan:
    """Plan a job without reading or downloading any weights. The options are those of `shardwise plan`.

    A job that does not fit raises ShardwiseError, whose `plan` is the nearest.
    """
    return forecast(model, parse(PlanOptions, spelt_out(options))).timed()


@process_settings()
@random_state_kept()
def forecast(model: Any, options: PlanOptions, *, advises: bool = False) -> Plan:
    if "objective" in options.given() and "task" not in options.given():
        options = replace(options, task="train")
    check_plan(options)
    base = spec = open_model(model, options, config_only=True).spec
    training = options.task == "train"
    settings = TrainOptions(**options.for_training() if training else {})
    if options.lora_rank:
        spec = add_lora(spec, replace(settings, lora_alpha=1), frozen_weights(spec, settings)).spec
    elif training:
        spec = replace(for_full_training(spec), trained=spec.trainable() - frozen_weights(spec, settings))
    site = replace(Site.of(spec, options, Group(), hardware=options.hardware), always_trace=True)
    loaded = model_to_train(spec, site) if training else LoadedModel(spec, arithmetic_dtype(site))
    root, frozen = loaded.root, _frozen(base, settings)
    # Each process has a copy of the model or a shard of it, and may split it over its share of the accelerators.
    cards = len(replace(site, group=Group(size=len(site.cards) or 1)).survey().compute)
    most = cards if options.task != "generate" or (options.batch_size or 1) > 1 else 1
    usual = [n for n in range(most, 0, -1) if most % n == 0 or site.cards[n - 1 : n] != site.cards[n : n + 1]]
    counts = [options.processes] if options.processes else usual  # even shares, or up to another kind of card
    refusals, plans = [], dict[int, Plan]()
    for count in counts:
        group = Group(size=count, local_size=count, launcher_bytes=resident_memory() * 2 // 3 * (count > 1))
        shared, tokenizer = replace(site, group=group, advises=advises), _TOKENIZER_BYTES * root.structure.vocabulary
        try:
            if training:
                length = _length(root, options)
                work = workload(root, settings, (length, length), settings.batch_size, group)
                found = plan_together(loaded, frozen, shared, work, settings, length, work.steps, tokenizer).plan
            else:
                found = loaded.new_planner(shared).plan(_work(root, options, count), held={HOST: tokenizer})
            plans[count] = replace(found, cost=found.timed().seconds / (1 if training else count) if counts[1:] else 0)
        except DoesNotFit as refusal:
            refusals.append(refusal)
    if (best := fastest([*plans.values()], 1)) is None:
        raise refusals[0 if training else -1]
    count = next(count for count in plans if plans[count] is best)
    how = f"Run it with --processes {count}."
    if replace(site, group=Group(size=count)).nodes > 1:
        how = f"Run it as {count} processes, with torchrun or srun on those machines."
    chosen = replace(best, notes=(*best.notes, how)) if count > 1 or len(plans) > 1 else best
    if not training:
        return chosen
    settings = replace(settings, merge=writes_model(spec, settings))
    return _with_disk(chosen, Saving(spec, root.structure, settings, 0, 1), options)


def _frozen(base: ModelSpec, options: TrainOptions) -> ModelSpec | None:
    """Returns the teacher or the reference, if the objective has one."""
    if options.frozen_model is not None:
        plain = ModelOptions(trust_remote_code=options.trust_remote_code)
        return open_model(options.frozen_model, plain, config_only=True).spec
    return base if options.needs.frozen_at(options.beta) else None


def _with_disk(plan: Plan, shortest: Saving, options: PlanOptions) -> Plan:
    """The run's length is not known. The plan gives a long run's disk, and is refused if no run would have room."""
    settings = shortest.options
    long = replace(shortest, total=(settings.save_total_limit + 1) * max(settings.save_steps, 1))
    plan = with_saving(plan, long)
    if not options.hardware:
        check_disk(plan, shortest)
        try:
            check_disk(plan, long)
        except DoesNotFit as refusal:
            note = f"A run that saves several checkpoints would be refused. {refusal}"
            return replace(plan, notes=(*plan.notes, note))
    return plan


def _length(root: Root, options: PlanOptions) -> int:
    """Returns the tokens in a sequence, or in the prompt of an objective that samples."""
    length = length_limit(root.structure, options.max_length, _USUAL_LENGTH)
    samples = NEEDS[options.objective].learns_from == "prompts"
    return prompt_limit(root.structure, length, options.max_completion_length) if samples else length


def _work(root: Root, options: PlanOptions, processes: int) -> Workload:
    length = _length(root, options)
    if options.task == "generate":
        new_tokens = options.max_new_tokens or length // 2
        if new_tokens >= length:
            raise ShardwiseError(f"--max-new-tokens {new_tokens} leaves no prompt in --max-length {length}. Lower it.")
        prompt = length if root.structure.is_encoder_decoder else length - new_tokens
        rows = max(options.num_beams, options.num_return_sequences)
        return Speculating(
            prompt, new_tokens, options.batch_size or 1, rows, options.batch_size, beams=options.num_beams > 1
        )
    return Scoring(length, length * (options.batch_size or 64) * processes, options.batch_size, processes=processes)
