"""Gives each of a model's tensors its source in a checkpoint, or refuses the checkpoint.

Experts are stacked as the model has them. Nothing is read for that, and quantised formats stay packed.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardwise import compat
from shardwise.compat import Conversion, ConversionStep, Model
from shardwise.errors import ShardwiseError, some_of
from shardwise.formats.quantisation_config import joined
from shardwise.model.towers import inside, stripped_towers, unbuilt_towers
from shardwise.weights.experts import Stacked, concatenated_experts, each_expert, interleaved_experts
from shardwise.weights.packed import PackedSource
from shardwise.weights.sources import Computed, Declared, MemoryTensor, TensorSource, same_numbers

_OLD_BUFFERS = re.compile(
    r"(att(n|ention)\.(masked_)?bias|\.causal_mask|rotary_emb\.(inv_freq|(cos|sin)_cached)|position_ids)$"
)
_PREDICTION_MODULE = re.compile(r"(^|\.)mtp(_\w+)?\.")
_PREDICTION_BLOCK = re.compile(r"(.+\.\d+)\.(eh_proj|enorm|hnorm)\.")
_CLASSIFIER = re.compile(
    r"For(SequenceClassification|TokenClassification|QuestionAnswering|MultipleChoice|RewardModel)$"
)
_CLASSIFIER_HEAD = re.compile(r"(score|classifier|classification_head|qa_outputs)\.")
_EXPERT_KEY = re.compile(r"(?P<module>.+\.experts)\.(?P<inside>(\d+\.)?(gate|up|gate_up|down)_proj)(\.weight)?")
_STACKS = ("gate_up_proj", "down_proj")


def match_tensors(
    model: Model, stored: Mapping[str, TensorSource], label: str, *, own_head: bool
) -> dict[str, TensorSource]:
    """A source for every name in the model's state dict. Names that stay tied share one source.

    With `own_head`, the config says that the head is not the embedding, so it must be stored.
    """
    state = model.state_dict(keep_vars=True)
    found = _translate(model, joined(stored, label))
    unbuilt, stripped = unbuilt_towers(model), stripped_towers(model, found)
    passed_on = {name: found.pop(name) for name in list(found) if inside(name, unbuilt)}
    buffers = dict(model.named_buffers())
    extra = [name for name in found if name not in state and name not in buffers]
    extra = [name for name in extra if not (_OLD_BUFFERS.search(name) or compat.may_be_unused(model, name))]
    extra = _without_prediction_blocks(extra, state)
    refuse_classifier(label, None, extra)
    found = {name: source for name, source in found.items() if name in state}
    for name, source in found.items():
        if isinstance(source, PackedSource) and isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D):
            found[name] = source.transposed()  # packed matrices are [out, in], whatever the layer's order
        _check_tensor(label, name, found[name], state[name])

    for names in _ties(model, own_head):
        # The file decides: T5's config says "tied" even for Flan-T5, which stores a head of its own.
        first = next((found[name] for name in names if name in found), None)
        if first is not None:
            found |= {name: first for name in names if same_numbers(first, found.get(name, first))}

    for name, tensor in state.items():  # fixed tables, such as Marian's sinusoids, are made and not stored
        if name not in found and name not in buffers and not tensor.requires_grad and compat.may_be_absent(model, name):
            found[name] = MemoryTensor(compat.initial_value(model, name))
    missing = [name for name in state if name not in found and not inside(name, stripped)]
    missing = [name for name in missing if not (name in buffers and compat.may_be_absent(model, name))]
    if missing:
        others = f" It holds {some_of(extra)}, for which the model has no place." if extra else ""
        raise ShardwiseError(
            f"{label} lacks {some_of(missing)}, which {type(model).__name__} needs.{others}\n"
            "Use a complete checkpoint, with the config.json that it was saved with."
        )
    if extra:
        raise ShardwiseError(
            f"{label} holds {some_of(extra)}, for which {type(model).__name__} has no place.\n"
            "Use the config.json that it was saved with, or remove those tensors if they are not needed."
        )
    return {name: found[name] for name in state if name in found} | passed_on


def _without_prediction_blocks(extra: list[str], state: Mapping[str, Tensor]) -> list[str]:
    """Blocks for multi-token prediction only draft. transformers knows them just at the published models' depths."""
    blocks = {match[1] for name in extra if (match := _PREDICTION_BLOCK.match(name))}
    blocks = {block for block in blocks if not any(inside(name, [block]) for name in state)}
    return [name for name in extra if not (inside(name, blocks) or _PREDICTION_MODULE.search(name))]


def refuse_classifier(label: str, architectures: Sequence[str] | None, extra: Sequence[str] = ()) -> None:
    """Its config's `architectures` may say so before any weight is downloaded. Otherwise its `extra` tensors do."""
    if (architectures and all(map(_CLASSIFIER.search, architectures))) or any(map(_CLASSIFIER_HEAD.match, extra)):
        raise ShardwiseError(
            f"{label} is a classifier or a reward model: its head gives scores, and not the next token.\n"
            "Run it with transformers, or give the language model that it was trained from. "
            "To reward GRPO with it, call it from a function in --reward-funcs."
        )


def declared_tensors(model: Model, dtype: torch.dtype, *, own_head: bool) -> dict[str, TensorSource]:
    """What a checkpoint of this model would hold, without the numbers."""
    state = model.state_dict()
    sources: dict[str, TensorSource] = {}
    for names in _ties(model, own_head):
        like = state[names[0]]
        sources |= dict.fromkeys(names, Declared(like.shape, dtype if like.is_floating_point() else like.dtype))
    return sources


def _ties(model: Model, own_head: bool) -> list[list[str]]:
    ties = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        is_head = own_head and model.get_submodule(name.rpartition(".")[0]) is model.get_output_embeddings()
        ties[name if is_head and name.endswith(".weight") else id(tensor)].append(name)
    return list(ties.values())


def _translate(model: Model, stored: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
    names, conversions = compat.translate_keys(model, stored)
    found = {name: stored[key] for key, name in names.items()}

    def convert(conversion: compat.Conversion, name: str) -> Tensor:
        return conversion.run(model, lambda key: stored[key].read())[name]

    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()} if conversions else {}
    for conversion in conversions:
        overhead = 3 * sum(stored[key].nbytes for key, _ in conversion.keys)  # as read, stacked and concatenated
        try:
            if experts := stacked_experts(conversion, stored, shapes[conversion.name]):
                found[conversion.name] = experts
                continue
            results = conversion.run(model, partial(on_meta, stored))
        except (RuntimeError, ValueError):
            continue  # a part is absent or misshapen, so the tensor is reported as missing
        for name, like in results.items():
            found[name] = Computed(like.shape, like.dtype, partial(convert, conversion, name), overhead)
    return found


def on_meta(tensors: Mapping[str, TensorSource], key: str) -> Tensor:
    return torch.empty(tensors[key].shape, dtype=tensors[key].dtype, device="meta")


def _check_tensor(label: str, name: str, source: TensorSource, wanted: Tensor) -> None:
    if wanted.is_floating_point() and (source.dtype.itemsize == 1 or not source.dtype.is_floating_point):
        raise ShardwiseError(
            f"{label} stores {name} as {source.dtype}, and it has no quantization_config that describes it.\n"
            "Use the config.json that it was saved with, or the model's float32, float16 or bfloat16 checkpoint."
        )
    if source.shape != wanted.shape:
        raise ShardwiseError(
            f"{label} stores {name} with shape {list(source.shape)}, and its config needs {list(wanted.shape)}.\n"
            "Use the config.json that these weights were saved with."
        )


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
    if steps[0] == ("stack", (0,)):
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
    kind, dims = step
    match kind, sorted(dim % 3 for dim in dims), stacks:
        case "concatenate", [1], _ if not undo:
            return concatenated_experts(stacks)
        case "concatenate", [2], _ if not undo:
            return _transposed(concatenated_experts([_transposed(stack) for stack in stacks]))
        case "transpose", [1, 2], [stack]:
            return _transposed(stack)
        case "transpose to fit", [1, 2], [stack]:
            return stack if stack.shape == shape else _transposed(stack)
        case "interleave" | "deinterleave", [1], [stack]:
            return interleaved_experts(stack, inverse=kind == ("interleave" if undo else "deinterleave"))
    return None


def _transposed(stack: TensorSource) -> TensorSource:
    return each_expert(stack, lambda expert: expert.transposed())
