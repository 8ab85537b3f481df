"""Stacks a checkpoint's experts as the model has them. Nothing is read, and quantised formats stay packed."""

import re
from collections.abc import Mapping
from itertools import chain

from torch import nn

from shardwise import compat
from shardwise.compat import Conversion, ConversionStep, Model
from shardwise.weights.experts import Stacked, concatenated_experts, each_expert, interleaved_experts
from shardwise.weights.sources import TensorSource

_EXPERT_KEY = re.compile(r"(?P<module>.+\.experts)\.(?P<inside>(\d+\.)?(gate|up|gate_up|down)_proj)(\.weight)?")
_STACKS = ("gate_up_proj", "down_proj")


def with_experts_stacked(model: Model, stored: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
    """Gives the experts of a quantised checkpoint the keys and the orientation that its original has.

    Quantisers store [out, in] matrices, often one for each expert. transformers converts those only for the families
    that were first published so, and not for Gemma 4 or Llama 4.
    """
    tensors, state = dict(stored), model.state_dict()
    modules: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_EXPERT_KEY.fullmatch, stored)):
        modules.setdefault(match["module"], {})[match["inside"]] = match.string
    samples = {module: next(iter(keys.values())) for module, keys in modules.items()}
    # Some quantisers put Gemma 4's experts inside a module called moe, as vLLM has them.
    originals = {module: [f"{module.replace('.moe.', '.')}.{stack}" for stack in _STACKS] for module in modules}
    names, _ = compat.translate_keys(model, {*samples.values(), *chain(*originals.values())})
    for module, keys in modules.items():
        wanted = originals[module]
        if samples[module] not in names or not all(names.get(key) in state for key in wanted):
            continue  # transformers converts these, or the model has no such stacks
        shapes = [tuple(state[names[key]].shape) for key in wanted]
        experts = model.get_submodule(names[wanted[0]].rpartition(".")[0])
        if stacks := _stacks_for(experts, {inside: stored[key] for inside, key in keys.items()}, shapes):
            for key in keys.values():
                del tensors[key]
            tensors.update(zip(wanted, stacks, strict=True))
    return tensors


def _stacks_for(
    experts: nn.Module, parts: Mapping[str, TensorSource], shapes: list[tuple[int, ...]]
) -> list[TensorSource] | None:
    """None if a part is absent or spare, which is reported when the tensors are matched."""
    if parts.keys() == {*_STACKS}:
        stacks = [parts[name] for name in _STACKS]
        is_flipped = [each.shape for each in stacks] == [(count, columns, rows) for count, rows, columns in shapes]
        return list(map(_transposed, stacks)) if is_flipped and any(each.packed_bytes for each in stacks) else stacks
    indices = range(shapes[0][0])
    apart = "0.gate_proj" in parts and getattr(experts, "is_concatenated", True)  # gpt-oss's rows alternate
    names = ("gate_proj", "up_proj", "down_proj") if apart else _STACKS
    if parts.keys() != {f"{index}.{name}" for index in indices for name in names}:
        return None
    try:
        *first, down = (Stacked([parts[f"{index}.{name}"] for index in indices]) for name in names)
        stacks = [concatenated_experts(first) if apart else first[0], down]
    except ValueError:
        return None
    return list(map(_transposed, stacks)) if any(compat.expert_stacks(experts).values()) else stacks


def stacked_experts(
    conversion: Conversion, stored: Mapping[str, TensorSource], shape: tuple[int, ...]
) -> TensorSource | None:
    """Follows one of transformers' conversions. None if it is of another kind, and ValueError for a bad part."""
    steps = conversion.steps()
    if len(shape) != 3 or not steps:
        return None
    groups = [[stored[key] for key in keys] for keys in conversion.keys_by_pattern()]
    if steps[0] == ConversionStep("stack", (0,)):
        stacks: list[TensorSource] = [Stacked(group) for group in groups]
        steps = steps[1:]
    else:
        stacks = [source for group in groups for source in group]
    if any(len(stack.shape) != 3 for stack in stacks):
        return None
    for step in steps:
        changed = after_step(step, stacks, shape)
        if changed is None:
            return None
        stacks = [changed]
    return stacks[0] if len(stacks) == 1 else None


def after_step(
    step: ConversionStep, stacks: list[TensorSource], shape: tuple[int, ...], *, undo: bool = False
) -> TensorSource | None:
    """Takes or undoes a step without reading the stacks. Returns None if that cannot be done expert by expert."""
    match step.kind, sorted(dim % 3 for dim in step.dims), stacks:
        case "concatenate", [1], _ if not undo:
            return concatenated_experts(stacks)
        case "concatenate", [2], _ if not undo:
            return _transposed(concatenated_experts([_transposed(stack) for stack in stacks]))
        case "transpose", [1, 2], [stack]:
            return _transposed(stack)
        case "transpose to fit", [1, 2], [stack]:
            return stack if stack.shape == shape else _transposed(stack)
        case "interleave" | "deinterleave", [1], [stack]:
            return interleaved_experts(stack, inverse=step.kind == ("interleave" if undo else "deinterleave"))
    return None


def _transposed(stack: TensorSource) -> TensorSource:
    return each_expert(stack, lambda expert: expert.transposed())
