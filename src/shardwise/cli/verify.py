"""`shardwise verify`: the chosen layout beside a reference run of transformers' own model, one after the other."""

import gc
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwise import compat
from shardwise.api.export import SAMPLE_TEXT
from shardwise.api.opening import Opened
from shardwise.api.session import Session
from shardwise.cli.announce import job, open_for
from shardwise.cli.starting import Command
from shardwise.compat import Model
from shardwise.data.tokens import encode_prompt
from shardwise.errors import ReportedError, ShardwiseError
from shardwise.layouts.stream import assign
from shardwise.machine.allocator import tune_allocator
from shardwise.machine.devices import HOST
from shardwise.machine.host import resident_memory
from shardwise.machine.process import process_settings
from shardwise.model.spec import ModelSpec
from shardwise.model.structure import Structure, Weight, find_structure
from shardwise.model.towers import drop_towers
from shardwise.options.base import parse
from shardwise.options.generation import GenerationOptions
from shardwise.options.model import ModelOptions
from shardwise.planning.plan import Plan
from shardwise.planning.workloads.generating import Generating
from shardwise.runtime.decode.decoding import Prompt
from shardwise.runtime.examples import Example
from shardwise.sizes import MIB, format_size
from shardwise.weights.sources import TensorSource

logger = logging.getLogger(__name__)

_TOKENS = 12
_SEARCH = {"num_beams": 2, "num_return_sequences": 2, "min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.15}
_WORKING_ROOM = 48 * MIB


@dataclass(frozen=True)
class Observation:
    outputs: Mapping[str, Tensor]
    """Holds each block's output, in the order in which the blocks ran."""
    gradients: Mapping[str, Tensor]
    """Holds the loss's gradient with respect to each block's input, last block first."""
    logits: Tensor
    beams: Sequence[Sequence[int]]
    beam_scores: Tensor


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    difference: float
    """This is the largest difference, relative to the norm of the reference run's tensor."""
    first_block: str | None = None


def verify(opened: Opened, options: ModelOptions, on_plan: Callable[[Plan], None]) -> list[Check]:
    ids = encode_prompt(opened.tokenizer, SAMPLE_TEXT)[:_TOKENS]
    session = Session(opened, options, on_plan)
    found = _in_layout(session, ids)
    structure, dtype, budget = session.root.structure, session.dtype, session.model.plan.budgets[HOST]
    del session
    gc.collect()
    tune_allocator(release_freed=True)
    expected = _reference(reference_model(opened.spec, whole=_fits_whole(structure, budget)), structure, ids)
    return _compare(found, expected, _TOLERANCES[dtype], exact_beams=dtype == torch.float32)


def _fits_whole(structure: Structure, budget: int) -> bool:
    floor = resident_memory() + _WORKING_ROOM
    largest = 4 * max(sum(weight.count for weight in unit.weights) for unit in structure.units)
    if floor + largest > budget:
        raise ShardwiseError(
            f"The plain run needs {format_size(floor + largest)} on cpu for one block, and the budget is "
            f"{format_size(budget)}.\n"
            f"Raise it with --max-memory cpu={(floor + largest) // MIB + 32}MiB."
        )
    whole = floor + 4 * structure.parameters <= budget
    logger.info("Comparing with transformers on the CPU in float32%s.", "" if whole else ", block by block")
    return whole


def _in_layout(session: Session, ids: Sequence[int]) -> Observation:
    structure = session.root.structure
    _, beams = next(session.complete_each([(ids, _SEARCH["max_new_tokens"], 0, parse(GenerationOptions, _SEARCH))]))
    assert not isinstance(beams, Exception)
    # What backward keeps, for every block, is less than this much cache.
    runner = session.runner(Generating(len(ids), new_tokens=16 * len(ids)))
    decoding, start = runner.decoding(), _decoder_start(session.spec.generation_config, structure)
    row = decoding.admit(Prompt(ids, 1, written=() if start is None else (start,)))
    assert row is not None
    while row.unread:
        read = decoding.read([row])
    logits = read[row].cpu()
    del decoding
    blocks = [unit.name for unit in structure.blocks]
    outputs, gradients = _watch_blocks(session.root.model, blocks, lambda: runner.score([Example(ids, ids)]).loss)
    scores = torch.tensor([each.score for each in beams])
    return Observation(outputs, gradients, logits, [each.token_ids for each in beams], scores)


def _decoder_start(generation_config: Model, structure: Structure) -> int | None:
    return generation_config.decoder_start_token_id if structure.is_encoder_decoder else None


def reference_model(spec: ModelSpec, *, whole: bool) -> Model:
    """Returns transformers' own model on the CPU. It holds one block's weights at a time, or with `whole` all."""
    model = drop_towers(spec.skeleton())
    model.generation_config = spec.generation_config
    compat.use_attention(model, "eager")
    for name, buffer in model.named_buffers():
        if name in spec.sources:
            buffer.copy_(spec.sources[name].read())

    def visit(weights: Sequence[Weight], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def with_weights(*inputs: Any) -> Any:
            _read(model, spec.sources, weights)
            try:
                return forward(*inputs, **kwargs)
            finally:
                _drop(model, weights)

        # Autograd would keep every block's weights for backward. This reads them again instead.
        return checkpoint(with_weights, *args, use_reentrant=False) if torch.is_grad_enabled() else with_weights(*args)

    for unit in find_structure(model, spec.sources).units:
        visiting = [] if whole or unit.loose else [weight for weight in unit.weights if weight.streamable]
        _read(model, spec.sources, [weight for weight in unit.weights if weight not in visiting])
        _drop(model, visiting)
        for module in {model.get_submodule(name) for name in unit.modules} if visiting else ():
            module.forward = partial(visit, visiting, module.forward)
    return model


def _read(model: Model, sources: Mapping[str, TensorSource], weights: Sequence[Weight]) -> None:
    for weight in weights:
        assign(model, weight, sources[weight.names[0]].read(torch.float32))


def _drop(model: Model, weights: Sequence[Weight]) -> None:
    for weight in weights:
        assign(model, weight, torch.tensor(torch.nan).expand(weight.shape))


def _reference(model: Model, structure: Structure, ids: Sequence[int]) -> Observation:
    row, start = torch.tensor([ids]), _decoder_start(model.generation_config, structure)

    def loss() -> torch.Tensor:
        if start is None:
            logits, labels = model(row[:, :-1], use_cache=False).logits, row[0, 1:]
        else:
            logits, labels = model(row, labels=row, use_cache=False).logits, row[0]
        return torch.nn.functional.cross_entropy(logits[0], labels, reduction="sum")

    outputs, gradients = _watch_blocks(model, [unit.name for unit in structure.blocks], loss)
    with torch.no_grad():
        logits = model(row, **({} if start is None else {"decoder_input_ids": torch.tensor([[start]])})).logits[:, -1]
        beams = model.generate(
            row, attention_mask=torch.ones_like(row), return_dict_in_generate=True, output_scores=True, **_SEARCH
        )
    tokens = beams.sequences[:, len(ids) if start is None else 1 :].tolist()
    return Observation(outputs, gradients, logits, tokens, beams.sequences_scores)


def _watch_blocks(
    model: nn.Module, blocks: Sequence[str], loss: Callable[[], Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    outputs: dict[str, Tensor] = {}
    gradients: dict[str, Tensor] = {}

    def keep(store: dict[str, Tensor], name: str, tensor: Tensor) -> None:
        store[name] = tensor.detach().to("cpu", torch.float32)

    def before(name: str, _module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        hidden = args[0].clone().requires_grad_()
        hidden.register_hook(partial(keep, gradients, name))
        return hidden, *args[1:]

    def after(name: str, _module: nn.Module, _args: object, output: Any) -> None:
        keep(outputs, name, output if isinstance(output, Tensor) else output[0])

    with ExitStack() as hooks, torch.enable_grad():
        for name in blocks:
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(partial(before, name)))
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(after, name)))
        loss().backward()
    return outputs, gradients


def _difference(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return float("inf")
    return float(((found - expected).norm() / expected.norm()).nan_to_num(torch.inf))


def _by_block(name: str, found: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float) -> Check:
    differences = {block: _difference(found[block], tensor) for block, tensor in expected.items()}
    first = next((block for block, difference in differences.items() if difference > tolerance), None)
    return Check(name, bool(differences) and first is None, max(differences.values(), default=float("inf")), first)


def _compare(found: Observation, expected: Observation, tolerance: float, *, exact_beams: bool) -> list[Check]:
    """In half precision, rounding may swap beams of nearly equal score, so only the scores must agree."""
    logits, scores = _difference(found.logits, expected.logits), _difference(found.beam_scores, expected.beam_scores)
    return [
        _by_block("block outputs", found.outputs, expected.outputs, tolerance),
        Check("logits", logits <= tolerance, logits),
        Check("beams", scores <= tolerance and (found.beams == expected.beams or not exact_beams), scores),
        _by_block("gradient", found.gradients, expected.gradients, 5 * tolerance),
    ]


@process_settings()
def run(command: Command) -> None:
    checks = []
    with job(command.reporting, forecast=False) as announce:
        checks = verify(open_for(command), command.loading, announce)
        if command.reporting.json:
            print(json.dumps({"passed": all(check.passed for check in checks), "checks": list(map(asdict, checks))}))
        for check in () if command.reporting.json else checks:
            verdict = "same" if check.passed else "DIFFERENT"
            print(f"{check.name}: {verdict}, relative difference {check.difference:.1e}")
    if failed := [check for check in checks if not check.passed]:
        where = f" The first block that differs is {failed[0].first_block}." if failed[0].first_block else ""
        raise ReportedError(
            f"This layout differs from the plain run in its {failed[0].name}.{where}\n"
            "Try --dtype float32, another --device, and SHARDWISE_KERNELS=off, to see which part is at fault."
        )
