"""The time of a whole job, from that of its passes."""

import math
from dataclasses import replace

from shardwise.machine.devices import HOST
from shardwise.planning.activations import Footprint
from shardwise.planning.costs import FLOAT
from shardwise.planning.plan import DISK, Place
from shardwise.planning.time.passes import ARITHMETIC, LINK, MEMORY, Passes, Seconds, overlapped, total
from shardwise.planning.workloads.base import Workload
from shardwise.planning.workloads.generating import Generating
from shardwise.planning.workloads.offloading import OffloadingCosts
from shardwise.planning.workloads.scoring import Scoring
from shardwise.planning.workloads.speculating import expected_tokens
from shardwise.planning.workloads.training import Training
from shardwise.runtime.layers.loss import chunk_tokens

_STEP_SECONDS, _ROW_SECONDS = 4e-4, 3e-5  # of Python, in picking a step's tokens
_UPDATE_BYTES = {"adamw": 44, "sgd": 24, "adafactor": 80}  # for each trained number, with its norm and its zeroing
_RECORDING = 12  # plain steps' worth of Python
_UNTRACED = Footprint(0, {}, False)


def duration(passes: Passes, work: Workload) -> Seconds:
    """For training it is one step."""
    if isinstance(work, Training):
        return _step(passes, work)
    if isinstance(work, Generating):
        return _generating(passes, work)
    assert isinstance(work, Scoring)
    return _scoring(passes, work, work.tokens * work.fill / work.processes)


def besides_steps(passes: Passes, work: Training) -> Seconds:
    """Evaluations, and the first use of the memory that the steps need."""
    uses = passes.plan.memory_by_use[HOST]
    fresh = sum(uses.get(use, 0) for use in ("optimizer", "gradients", "activations")) / work.processes
    first_use = fresh * passes.overheads.first_use / (passes.rates.fresh_pages() * passes.share)
    return total(_scoring(passes, work, work.evaluated), {MEMORY: first_use * work.from_start})


def _forward(passes: Passes, work: Workload, tokens: float, products: float = 1) -> Seconds:
    """The blocks of one pass that scores or trains."""
    length = min(work.length * min(2 * work.fill, 1), tokens)
    if not passes.facts.structure.is_encoder_decoder:
        return passes.blocks(tokens, length / 2, products=products)
    inputs, outputs = work.length_shares
    encoding = passes.blocks(tokens * inputs, length * inputs, encoder=True, products=products)
    return total(encoding, passes.blocks(tokens * outputs, length * (inputs + outputs), products=products))


def _head(passes: Passes, work: Workload, tokens: float, products: float = 1) -> Seconds:
    rows = tokens * work.supervised
    chunks = math.ceil(rows / chunk_tokens(passes.facts.structure.vocabulary, on_host=passes.facts.on_host))
    return passes.head(rows, max(chunks, 1), products)


def _scoring(passes: Passes, work: Workload, tokens: float) -> Seconds:
    count = math.ceil(tokens / passes.plan.settings.limit.tokens)
    return (
        total(_forward(passes, work, tokens / count), _head(passes, work, tokens / count), times=count) if count else {}
    )


def _step(passes: Passes, work: Training) -> Seconds:
    facts, plan, tokens = passes.facts, passes.plan, work.tokens * work.fill
    count = max(math.ceil(tokens / plan.settings.limit.tokens), 1)
    each, backward = tokens / count, 1 if work.lora else 1 + passes.overheads.weight_gradient
    one_pass = total(
        total(_forward(passes, work, each), times=1 + plan.settings.checkpointing),
        _forward(passes, work, each, backward),
        _head(passes, work, each),
        _head(passes, work, each, backward + work.together - 1),
    )
    costs = OffloadingCosts(facts, _UNTRACED, plan.settings, work)
    in_pass, in_update, disk = costs.traffic(plan)
    trained = sum(weight.count for weight in facts.structure.weights if weight.trained)
    trained //= work.processes if plan.settings.sharding.stage else 1
    updated_on = HOST if plan.settings.offloading or plan.settings.sharding.offload else plan.first_device
    update = {MEMORY: trained * _UPDATE_BYTES[work.optimizer] * passes.overheads.update / passes.bandwidth(updated_on)}
    moved = {LINK: in_pass[HOST] / passes.rates.link(plan.first_device)} if not facts.on_host else {}
    on_disk, cached = count * in_pass[DISK] + in_update[DISK], passes.rates.is_cached(disk.working_bytes)
    if on_disk and cached:  # each byte is copied into or out of the page cache, and the system writes behind
        update[MEMORY] += 4 * on_disk / passes.bandwidth(HOST)
        update[DISK] = max(disk.written_bytes / passes.rates.disk(work.folder) - count * sum(one_pass.values()), 0) / 2
    elif on_disk:
        moved[DISK] = in_pass[DISK] / passes.rates.disk(work.folder)
        update[DISK] = in_update[DISK] / passes.rates.disk(work.folder)
    busy = sum(one_pass.values())
    hidden = math.hypot(busy, *moved.values()) / (busy + sum(moved.values()))
    gathered = facts.dtype.itemsize if plan.settings.sharding.trainer == "fsdp" else FLOAT
    slowdown = passes.overheads.gathering if plan.settings.sharding.stage == 3 else passes.overheads.between_processes
    exchanging = costs.exchanging(count, gathered, passes.rates.between(plan.first_device)) * slowdown
    return total(total(one_pass, moved, times=count * hidden), overlapped(update), {LINK: exchanging})


def _generating(passes: Passes, work: Generating) -> Seconds:
    limit, encoder_decoder = passes.plan.settings.limit, passes.facts.structure.is_encoder_decoder
    batches, length = math.ceil(work.prompts / limit.prompts), work.length * work.fill
    prompts = work.prompts / batches
    reads = math.ceil(prompts * length / limit.tokens)
    reading = passes.blocks(prompts * length / reads, length / (1 if encoder_decoder else 2), encoder=encoder_decoder)
    rows, steps, keys = prompts * work.rows, work.new_tokens - (not encoder_decoder), length + work.new_tokens / 2

    def step(passes: Passes, rows: float) -> Seconds:
        return total(
            passes.blocks(rows, keys, step=True),
            passes.head(rows),
            {ARITHMETIC: (_STEP_SECONDS + _ROW_SECONDS * rows) * passes.python},
        )

    decoding = total(step(passes, rows), times=steps)
    if limit.draft is not None and limit.draft.kind != "lookup":  # which may find nothing
        gained, drafter = expected_tokens(limit.draft), _drafter(passes)
        nodes, depth = (
            min(limit.draft.nodes, 1 / max(4 * limit.draft.node_cost, 1e-9)),
            min(limit.draft.steps, 1.5 * gained),
        )
        share = getattr(work, "assistant_share", 0) or passes.overheads.drafting
        drafting = total(step(drafter, prompts * limit.draft.width), times=depth * share)
        decoding = total(step(passes, prompts * (nodes + 1)), drafting, times=math.ceil(steps / gained))
    blocks = len(passes.facts.structure.blocks) * passes.facts.fast.replay
    once = {ARITHMETIC: _RECORDING * blocks * passes.overheads.block * passes.python}
    return total(total(total(reading, times=reads), passes.head(prompts), decoding, times=batches), once)


def _drafter(passes: Passes) -> Passes:
    """The same model in 4 bits, and resident."""
    places = {name: Place(place.computes, place.computes) for name, place in passes.plan.places.items()}
    facts = passes.facts.in_four_bits(experts=False) or passes.facts
    return replace(passes, facts=facts, plan=replace(passes.plan, places=places))
