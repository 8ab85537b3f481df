"""Follows transformers' conversions of stored experts on sources, so that nothing is read and formats stay packed."""

from collections.abc import Mapping

from shardwise.hf_internals import Conversion, ConversionStep
from shardwise.weights.experts import Stacked, concatenated_experts, each_expert, interleaved_experts
from shardwise.weights.sources import TensorSource


def stacked_experts(
    conversion: Conversion, stored: Mapping[str, TensorSource], shape: tuple[int, ...]
) -> TensorSource | None:
    """None if the conversion is of another kind. It raises ValueError if a part is absent or misshapen."""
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
        changed = _after(step, stacks, shape)
        if changed is None:
            return None
        stacks = [changed]
    return stacks[0] if len(stacks) == 1 else None


def _after(step: ConversionStep, stacks: list[TensorSource], shape: tuple[int, ...]) -> TensorSource | None:
    match step.kind, sorted(dim % 3 for dim in step.dims), stacks:
        case "concatenate", [1], _:
            return concatenated_experts(stacks)
        case "concatenate", [2], _:
            return _transposed(concatenated_experts([_transposed(stack) for stack in stacks]))
        case "transpose", [1, 2], [stack]:
            return _transposed(stack)
        case "transpose to fit", [1, 2], [stack]:
            return stack if stack.shape == shape else _transposed(stack)
        case "interleave" | "deinterleave", [1], [stack]:
            return interleaved_experts(stack, inverse=step.kind == "deinterleave")
    return None


def _transposed(stack: TensorSource) -> TensorSource:
    return each_expert(stack, lambda expert: expert.transposed())
