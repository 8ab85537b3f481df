"""Gives each of a model's tensors its source in a checkpoint, or refuses the checkpoint."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from shardwise import compat
from shardwise.compat import Config, Model
from shardwise.errors import ShardwiseError, some_of
from shardwise.formats.quantisation_config import joined
from shardwise.model.expert_keys import stacked_experts
from shardwise.model.towers import inside, stripped_towers, unbuilt_towers
from shardwise.weights.packed import PackedSource
from shardwise.weights.sources import Computed, Declared, MemoryTensor, TensorSource, same_numbers

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_OLD_BUFFERS = re.compile(
    r"(att(n|ention)\.(masked_)?bias|\.causal_mask|rotary_emb\.(inv_freq|(cos|sin)_cached)|position_ids)$"
)
_PREDICTION_MODULE = re.compile(r"(^|\.)mtp(_\w+)?\.")
_PREDICTION_BLOCK = re.compile(r"(.+\.\d+)\.(eh_proj|enorm|hnorm)\.")
_CLASSIFIER = re.compile(
    r"For(SequenceClassification|TokenClassification|QuestionAnswering|MultipleChoice|RewardModel)$"
)
_CLASSIFIER_HEAD = re.compile(r"(score|classifier|classification_head|qa_outputs)\.")


def whole_tensors(stored: Mapping[str, TensorSource], label: str) -> dict[str, TensorSource]:
    """A checkpoint's tensors under the keys that it would have if it were not quantised."""
    return joined({_WRAPPERS.sub("", key): source for key, source in stored.items()}, label)


def match_tensors(
    model: Model, stored: Mapping[str, TensorSource], label: str, *, own_head: bool
) -> dict[str, TensorSource]:
    """A source for every name in the model's state dict. Names that stay tied share one source.

    With `own_head`, the config says that the head is not the embedding, so it must be stored.
    """
    state = model.state_dict(keep_vars=True)
    found = _translate(model, whole_tensors(stored, label))
    unbuilt, stripped = unbuilt_towers(model), stripped_towers(model, found)
    passed_on = {name: found.pop(name) for name in list(found) if inside(name, unbuilt)}
    buffers = dict(model.named_buffers())
    extra = [name for name in found if name not in state and name not in buffers]
    extra = [name for name in extra if not (_OLD_BUFFERS.search(name) or compat.may_be_unused(model, name))]
    extra = _without_prediction_blocks(extra, state)
    if any(map(_CLASSIFIER_HEAD.match, extra)):
        raise _classifier(label)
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


def refuse_classifier(label: str, config: Config) -> None:
    """Its config says so before any weight is downloaded."""
    if config.architectures and all(map(_CLASSIFIER.search, config.architectures)):
        raise _classifier(label)


def _classifier(label: str) -> ShardwiseError:
    return ShardwiseError(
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

    def empty(key: str) -> Tensor:
        return torch.empty(stored[key].shape, dtype=stored[key].dtype, device="meta")

    def convert(conversion: compat.Conversion, name: str) -> Tensor:
        return conversion.run(model, lambda key: stored[key].read())[name]

    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()} if conversions else {}
    for conversion in conversions:
        overhead = 3 * sum(stored[key].nbytes for key, _ in conversion.keys)  # as read, stacked and concatenated
        try:
            if experts := stacked_experts(conversion, stored, shapes[conversion.name]):
                found[conversion.name] = experts
                continue
            results = conversion.run(model, empty)
        except (RuntimeError, ValueError):
            continue  # a part is absent or misshapen, so the tensor is reported as missing
        for name, like in results.items():
            found[name] = Computed(like.shape, like.dtype, partial(convert, conversion, name), overhead)
    return found


def _check_tensor(label: str, name: str, source: TensorSource, wanted: Tensor) -> None:
    if wanted.is_floating_point() and not source.dtype.is_floating_point:
        raise ShardwiseError(
            f"{label} stores {name} as {source.dtype}, so it is quantised in a format that is not supported.\n"
            "Use the model's float32, float16 or bfloat16 checkpoint."
        )
    if source.shape != wanted.shape:
        raise ShardwiseError(
            f"{label} stores {name} with shape {list(source.shape)}, and its config needs {list(wanted.shape)}.\n"
            "Use the config.json that these weights were saved with."
        )
