"""Lays a model's tensors out under the keys that its base stores them under.

transformers renames, stacks and splits some tensors as it loads them. Other tools know only the published keys.
"""

from collections.abc import Collection, Hashable, Mapping
from functools import partial, reduce
from itertools import accumulate

import torch
from torch import Tensor

from shardwise import compat
from shardwise.compat import Conversion, Model
from shardwise.model.edits import token_matrices
from shardwise.model.key_matching import after_step, on_meta
from shardwise.model.quantise import as_stored
from shardwise.model.save_dtypes import SaveDtype, saved_dtypes
from shardwise.model.spec import ModelSpec, Origin
from shardwise.weights.derived import Converted, WithRows
from shardwise.weights.experts import experts_of
from shardwise.weights.sources import Computed, Declared, TensorSource

Tensors = dict[str, TensorSource]


def stored_tensors(spec: ModelSpec, dtype: SaveDtype, *, packed: bool) -> Tensors:
    """Returns what to write, still unread. Quantised weights are dequantised, unless `packed`."""
    model, origin = spec.skeleton(), spec.origin
    whole = {name for name, source in spec.sources.items() if packed and as_stored(source)}
    layout, dtypes = _layout(model, spec), saved_dtypes(spec, dtype)
    names, conversions = compat.translate_keys(model, layout)
    tensors = {key: spec.sources[name] for key, name in names.items() if name in spec.sources}
    written = {name for name in names.values() if name in spec.sources}
    for conversion in conversions:
        made = list(conversion.run(model, partial(on_meta, layout)))
        if whole.isdisjoint(made):
            parts = _reverted(model, conversion, {name: spec.sources[name] for name in made}, layout, origin)
            if dtype is not None:
                dtypes |= dict.fromkeys(parts.values(), dtypes[spec.sources[conversion.name]])
            tensors |= parts
        else:  # a quantised matrix cannot be cut or joined
            tensors |= {name: spec.sources[name] for name in made}
        written.update(made)
    added = {name: name for name in _not_written(spec, written)}
    if added and not all(key == name for key, name in names.items() if name in spec.sources):
        added = compat.stored_keys(model, list(added))
    tensors |= {key: spec.sources[name] for name, key in added.items()}
    tensors = {
        key: (packed and as_stored(each)) or Converted(each, dtypes.get(each, each.dtype), key)
        for key, each in tensors.items()
    }
    unused = {key: layout[key] for key, name in names.items() if name not in spec.sources}
    tensors |= _carried_over(model, spec, unused, dtype or torch.float32)
    prefix = f"{model.base_model_prefix}."
    if added and any(name == prefix + key for key, name in names.items()):
        # The base was saved without its head, and transformers 4 refuses such keys beside a head.
        heads = {*added.values(), *(key for key, name in names.items() if key == name and name in spec.sources)}
        return {key if key in heads else prefix + key: source for key, source in tensors.items()}
    return tensors


def _layout(model: Model, spec: ModelSpec) -> Mapping[str, TensorSource]:
    """The keys and shapes of the base's files. With no such files, those that transformers would save."""
    if spec.origin is not None:
        return spec.origin.stored
    # Loading restores only the architecture's own ties, so a weight that a caller tied is written under each name.
    stock = compat.build_empty(spec.model_class, spec.config, torch.float32).state_dict(keep_vars=True)
    ties = {name: (source, id(stock.get(name))) for name, source in spec.sources.items()}
    saved = compat.saved_tensors(model, _once_each(ties))
    return {key: Declared(like.shape, like.dtype) for key, like in saved.items()}


def _once_each(sources: Mapping[str, Hashable]) -> list[str]:
    """The first name of each group of tied weights."""
    first: dict[Hashable, str] = {}
    return [name for name, source in sources.items() if first.setdefault(source, name) == name]


def _not_written(spec: ModelSpec, written: Collection[str]) -> list[str]:
    """Finds what has no key in the base, such as a head that was tied to the embedding until one changed."""
    covered = {spec.sources[name] for name in written}
    names = [name for name in _once_each(spec.sources) if spec.sources[name] not in covered]
    if spec.origin is None:
        return names
    loaded = spec.origin.sources
    stored = {loaded[name] for name in written}
    return [name for name in names if loaded[name] in stored]  # the others are fixed tables, which loading makes


def _carried_over(model: Model, spec: ModelSpec, unused: Tensors, dtype: torch.dtype) -> Tensors:
    """The tensors that the model ignores, such as layers for multi-token prediction, which other tools may need."""
    if not unused or spec.origin is None:
        return {}
    embedding = token_matrices(model)[0]
    old, new = spec.origin.sources[embedding], spec.sources[embedding]
    tensors: Tensors = {}
    for key, source in unused.items():
        tensor = Converted(source, dtype, key) if source.packed_bytes else source
        if source.shape == old.shape and new.length > old.length:  # its own embedding or head must fit the config
            added = range(old.length, new.length)
            tensor = WithRows(tensor, added, torch.zeros(len(added), old.shape[1]), tensor.dtype)
        tensors[key] = tensor
    return tensors


def _reverted(
    model: Model, conversion: Conversion, made: Tensors, layout: Mapping[str, TensorSource], origin: Origin | None
) -> Tensors:
    """The stored tensors that `conversion` turns into `made`."""
    keys = [key for key, _ in conversion.keys]
    if origin is not None and all(origin.sources[name] is made[name] for name in made):
        return {key: layout[key] for key in keys}
    if experts := _unstacked(conversion, made[conversion.name], layout):
        return experts

    dtype = reduce(torch.promote_types, {each.dtype for each in made.values()})

    def revert(key: str) -> Tensor:
        return conversion.revert(model, {name: each.read(dtype) for name, each in made.items()})[key]

    shapes = conversion.revert(model, {name: on_meta(made, name) for name in made})
    overhead = sum(each.overhead + 3 * 4 * each.nbytes // each.dtype.itemsize for each in made.values())
    return {key: Computed(shapes[key].shape, dtype, partial(revert, key), overhead) for key in keys}


def _unstacked(conversion: Conversion, stack: TensorSource, layout: Mapping[str, TensorSource]) -> Tensors | None:
    """Undoes the conversions of experts without reading them. None for other kinds, which need the whole tensor."""
    steps, groups = conversion.steps(), conversion.keys_by_pattern()
    if len(stack.shape) != 3 or not steps:
        return None
    if steps in ([("stack", (0,))], [("stack", (0,)), ("concatenate", (1,))]):
        tensors: Tensors = {}
        for expert, keys in zip(experts_of(stack), zip(*filter(None, groups), strict=True), strict=True):
            ends = accumulate(layout[key].length for key in keys)
            tensors |= {key: expert.part(end - layout[key].length, end) for key, end in zip(keys, ends, strict=True)}
        return tensors
    key = conversion.keys[0][0]
    undone = after_step(steps[0], [stack], layout[key].shape, undo=True) if len(steps) == 1 else None
    return None if undone is None else {key: undone}
