"""`shardwise verify`: the chosen layout beside a reference run of transformers' own model, one after the other."""

import gc
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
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


Observed = Mapping[str, Mapping[str | None, Tensor]]
"""Maps each check to the tensors that it compares. Those of blocks are under their names, in the order of use."""
Beams = Sequence[Sequence[int]]


@process_settings()
def run(command: Command) -> None:
    checks = []
    with job(command.reporting, forecast=False) as announce:
        checks = _checks(open_for(command), command.loading, announce)
        if command.reporting.json:
            print(json.dumps({"passed": all(check["passed"] for check in checks), "checks": checks}))
        for check in () if command.reporting.json else checks:
            verdict = "same" if check["passed"] else "DIFFERENT"
            print(f"{check['name']}: {verdict}, relative difference {check['difference']:.1e}")
    if failed := next((check for check in checks if not check["passed"]), None):
        where = f" The first block that differs is {failed['first_block']}." if failed["first_block"] else ""
        raise ReportedError(
            f"This layout differs from the plain run in its {failed['name']}.{where}\n"
            "Try --dtype float32, another --device, and SHARDWISE_KERNELS=off, to see which part is at fault."
        )


def _checks(opened: Opened, options: ModelOptions, on_plan: Callable[[Plan], None]) -> list[dict[str, Any]]:
    """Each check has its largest difference, relative to the norm of the reference run's tensor."""
    ids = encode_prompt(opened.tokenizer, SAMPLE_TEXT)[:_TOKENS]
    session = Session(opened, options, on_plan)
    found, beams = _in_layout(session, ids)
    structure, dtype, budget = session.root.structure, session.dtype, session.model.plan.budgets[HOST]
    del session
    gc.collect()
    tune_allocator(release_freed=True)
    model, checks = reference_model(opened.spec, whole=_fits_whole(structure, budget)), []
    expected, expected_beams = _reference(model, structure, ids)
    for name, tensors in expected.items():
        tolerance = _TOLERANCES[dtype] * (5 if name == "gradient" else 1)
        differences = {block: _difference(found[name][block], tensor) for block, tensor in tensors.items()}
        first = next((block for block, difference in differences.items() if difference > tolerance), None)
        largest = max(differences.values(), default=torch.inf)
        # In half precision, rounding may swap beams of nearly equal score, so only the scores must agree.
        passed = largest <= tolerance and (name != "beams" or dtype != torch.float32 or beams == expected_beams)
        checks.append({"name": name, "passed": passed, "difference": largest, "first_block": first})
    return checks


def _difference(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return torch.inf
    return float(((found - expected).norm() / expected.norm()).nan_to_num(torch.inf))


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


def _in_layout(session: Session, ids: Sequence[int]) -> tuple[Observed, Beams]:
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
    scores = torch.tensor([each.score for each in beams])
    found = _observe(session.root.model, structure, lambda: runner.score([Example(ids, ids)]).loss, logits, scores)
    return found, [each.token_ids for each in beams]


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


def _reference(model: Model, structure: Structure, ids: Sequence[int]) -> tuple[Observed, Beams]:
    row, start = torch.tensor([ids]), _decoder_start(model.generation_config, structure)

    def loss() -> torch.Tensor:
        if start is None:
            logits, labels = model(row[:, :-1], use_cache=False).logits, row[0, 1:]
        else:
            logits, labels = model(row, labels=row, use_cache=False).logits, row[0]
        return torch.nn.functional.cross_entropy(logits[0], labels, reduction="sum")

    with torch.no_grad():
        logits = model(row, **({} if start is None else {"decoder_input_ids": torch.tensor([[start]])})).logits[:, -1]
        beams = model.generate(
            row, attention_mask=torch.ones_like(row), return_dict_in_generate=True, output_scores=True, **_SEARCH
        )
    tokens = beams.sequences[:, len(ids) if start is None else 1 :].tolist()
    return _observe(model, structure, loss, logits, beams.sequences_scores), tokens


def _observe(model: Model, structure: Structure, loss: Callable[[], Tensor], logits: Tensor, beams: Tensor) -> Observed:
    """Runs the loss and its backward pass, for each block's output and its input's gradient. `beams` are scores."""
    outputs, gradients = dict[str | None, Tensor](), dict[str | None, Tensor]()

    def keep(store: dict[str | None, Tensor], name: str, tensor: Tensor) -> None:
        store[name] = tensor.detach().to("cpu", torch.float32)

    def before(name: str, _module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        hidden = args[0].clone().requires_grad_()
        hidden.register_hook(partial(keep, gradients, name))
        return hidden, *args[1:]

    def after(name: str, _module: nn.Module, _args: object, output: Any) -> None:
        keep(outputs, name, output if isinstance(output, Tensor) else output[0])

    with ExitStack() as hooks, torch.enable_grad():
        for name in (unit.name for unit in structure.blocks):
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(partial(before, name)))
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(after, name)))
        loss().backward()
    return {"block outputs": outputs, "logits": {None: logits}, "beams": {None: beams}, "gradient": gradients}
