"""Adds PEFT's LoRA layers to a spec, and names what they learn as PEFT's files do."""

import copy
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from shardwise.compat import Model
from shardwise.errors import ShardwiseError, first_line
from shardwise.model.edits import token_matrices
from shardwise.model.lora.base import AdapterBase
from shardwise.model.lora.files import Adapter
from shardwise.model.lora.layers import attach_lora, attach_new_rows
from shardwise.model.lora.parameter_targets import Target, chosen_targets
from shardwise.model.lora.targets import lora_targets, matching_modules, names_for_peft
from shardwise.model.save_dtypes import SaveDtype, saved_dtypes
from shardwise.model.spec import ModelSpec
from shardwise.model.structure import NEW_ROWS
from shardwise.model.towers import inside
from shardwise.options.training import TrainOptions
from shardwise.weights.derived import WithRows
from shardwise.weights.sources import Computed, MemoryTensor, TensorSource

_ALWAYS_ALLOWED_RANK = 1024  # so that a recipe for a large model can be tried on a small one


@dataclass(frozen=True)
class Lora:
    spec: ModelSpec
    """With the new layers in it, and only what LoRA trains unfrozen."""
    config: Any
    rows: Sequence[int]
    """The tokens whose rows of the embedding and head are trained, in rising order."""
    grown: Mapping[str, TensorSource]
    """Frozen tensors that new tokens made longer, such as the head's bias."""
    parameters: Sequence[Target]
    """Those of --lora-target-parameters."""
    files: AdapterBase

    def adapter(self, trained: Mapping[str, TensorSource]) -> Adapter:
        """Trained rows are saved inside their whole matrix, as PEFT's `save_embedding_layers` does."""
        tensors, trained = dict(self.grown), dict(trained)
        for target in self.parameters:
            tensors |= zip(target.keys, target.as_peft_has_them(*map(trained.pop, target.our_names)), strict=True)
        for name, source in trained.items():
            if name.endswith(NEW_ROWS):
                source = WithRows(self.spec.sources[_matrix_of(name)], self.rows, source.read(), torch.float32)
            tensors[_key(name)] = source
        settings = self.config.to_dict() | {"inference_mode": True}
        settings |= {key: sorted(value) for key, value in settings.items() if isinstance(value, set)}
        return Adapter(self.spec.name, settings, tensors, self.files.quantisation, self.files.digest)

    def resumed(self, adapter: Adapter) -> ModelSpec:
        sources, learned = self.spec.sources, {}
        for name in self.spec.trained:
            if saved := adapter.tensors.get(_key(name)):
                learned[sources[name]] = MemoryTensor(saved.gather(self.rows)) if name.endswith(NEW_ROWS) else saved
        for target in self.parameters:
            halves = target.as_we_have_them(*(adapter.tensors[key] for key in target.keys))
            learned |= {sources[name]: half for name, half in zip(target.our_names, halves, strict=True)}
        return replace(self.spec, sources={name: learned.get(source, source) for name, source in sources.items()})


def _matrix_of(name: str) -> str:
    return name.replace(NEW_ROWS, "weight")


def result_bytes(spec: ModelSpec, dtype: SaveDtype, *, model: bool) -> int:
    """The size of what training this spec leaves: its adapter if it has LoRA's layers, and the `model` if asked."""
    adapter = sum(4 * math.prod(spec.sources[_matrix_of(name)].shape) for name in spec.trained) if spec.adapt else 0
    if not model:
        return adapter
    added = {spec.sources[name] for name in spec.trained if ".lora_" in name or name.endswith(NEW_ROWS)}
    changed = {spec.sources[_updated_by(name)] for name in spec.trained}
    return adapter + sum(
        math.prod(source.shape) * (torch.float32 if source in changed and own != dtype else own).itemsize
        for source, own in saved_dtypes(spec, dtype).items()
        if source not in added
    )


def _updated_by(trained: str) -> str:
    """The name of the base's weight that a trained one is merged into."""
    name = re.sub(r"\.lora_[AB]\..*", ".base_layer.weight", _matrix_of(trained))
    return re.sub(r"\.lora_(\w+)\.(left|right)$", r".\1", name)


def _key(name: str) -> str:
    return _matrix_of(name).replace(".default.", ".")


def add_lora(
    base: ModelSpec,
    options: TrainOptions,
    frozen: Collection[str] = (),
    files: AdapterBase = AdapterBase(),  # noqa: B008 (it is frozen)
    new_ids: range = range(0),
    other_rows: Collection[int] = (),
) -> Lora:
    """Layers whose weights are `frozen` get no adapter, unless all of the targets are, which --freeze refuses."""
    import peft

    skeleton, seed = base.skeleton(), options.seed
    in_full = matching_modules(skeleton, options.lora_modules_to_save, "--lora-modules-to-save")
    whole = {source for name, source in base.sources.items() if inside(name, in_full)}
    named = lora_targets(skeleton, options.lora_target_modules)
    targets = [name for name in named if base.sources[f"{name}.weight"] not in whole]
    if not (options.lora_init and options.freeze):  # an adapter that goes on keeps all its layers
        targets = [name for name in targets if f"{name}.weight" not in frozen] or targets
    parameters = chosen_targets(skeleton, options, targets, in_full)
    adapted = [*(f"{name}.weight" for name in targets), *(target.name for target in parameters)]
    _check_rank(options.lora_rank, [base.sources[name].shape[-2:] for name in adapted])
    ids = sorted({*new_ids, *other_rows})
    with_rows = [name for name in token_matrices(skeleton) if ids and base.sources[name] not in whole]
    changed = [name for name in frozen if name in (*adapted, *with_rows) or base.sources[name] in whole]
    if changed and options.freeze:
        raise ShardwiseError(f"LoRA would train {min(changed)}, which is frozen. Leave it out of --freeze.")
    config = peft.LoraConfig(
        task_type="SEQ_2_SEQ_LM" if base.config.is_encoder_decoder else "CAUSAL_LM",
        base_model_name_or_path=files.name,
        revision=files.commit,
        r=options.lora_rank,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules=names_for_peft(targets, skeleton),
        fan_in_fan_out=any(isinstance(skeleton.get_submodule(name), Conv1D) for name in targets),
    )

    def adapt(model: Model) -> None:
        try:
            with torch.device("meta"):  # nothing is allocated until a plan has found room for it
                peft.inject_adapter_in_model(copy.deepcopy(config), model)
        except ValueError as error:
            raise ShardwiseError(
                f"PEFT cannot adapt this model: {first_line(error)}.\nChoose other --lora-target-modules."
            ) from error
        for target in parameters:
            scale = config.lora_alpha / options.lora_rank
            attach_lora(model.get_submodule(target.module), target.attribute, options.lora_rank, scale)
        for name in with_rows:
            attach_new_rows(model.get_submodule(name.rpartition(".")[0]), ids)

    adapt(skeleton)
    rows = {source: MemoryTensor(source.gather(ids).float()) for source in {base.sources[name] for name in with_rows}}
    known = {**base.sources, **{name.removesuffix("weight") + NEW_ROWS: rows[base.sources[name]] for name in with_rows}}
    for number, target in enumerate(parameters):
        first, second = target.peft_shapes(options.lora_rank)
        halves = target.as_we_have_them(_start(first, seed * 100_003 - 1 - number), _start(second, None))
        known |= dict(zip(target.our_names, halves, strict=True))
    sources = _adapted_sources(skeleton, known, seed)
    old = set(base.sources.values()) - whole
    trained = frozenset(name for name, source in sources.items() if source not in old)
    saved = replace(config, modules_to_save=_saved_apart(base, in_full, with_rows) or None)
    saved.target_parameters = list(options.lora_target_parameters) or None
    tokens = base.sources[token_matrices(skeleton)[0]].length
    biases = {name: each for name, each in base.sources.items() if new_ids and name.endswith("bias")}
    grown = {name: each for name, each in biases.items() if each.shape[-1] == tokens}
    return Lora(replace(base, sources=sources, adapt=adapt, trained=trained), saved, ids, grown, parameters, files)


def _adapted_sources(adapted: Model, known: Mapping[str, TensorSource], seed: int) -> dict[str, TensorSource]:
    """Gives each tensor of the adapted model a source. Those of PEFT's layers are new, and the others are `known`."""
    sources: dict[str, TensorSource] = {}
    for name, tensor in adapted.state_dict().items():
        if source := known.get(name.replace(".base_layer.", ".")):
            sources[name] = source
        elif ".lora_" in name:
            sources[name] = _start(tensor.shape, seed * 100_003 + len(sources) if ".lora_A." in name else None)
    return sources


def _saved_apart(base: ModelSpec, in_full: Sequence[str], with_rows: Sequence[str]) -> list[str]:
    """Lists the modules that PEFT is to load as copies. It would untie them, so tied ones are loaded in place."""
    # `resize_token_embeddings` ties the head if the config says so, even Flan-T5's, so that must be a copy too.
    heads = with_rows[1:][-1:] if getattr(base.config, "tie_word_embeddings", False) else []
    uses = Counter(base.sources.values())
    tied = {name.rpartition(".")[0] for name, source in base.sources.items() if uses[source] > 1}
    return [name for name in (*in_full, *(head.removesuffix(".weight") for head in heads)) if name not in tied]


def _check_rank(rank: int, shapes: Sequence[tuple[int, ...]]) -> None:
    full = max(map(min, shapes), default=0)
    if rank > max(full, _ALWAYS_ALLOWED_RANK):
        raise ShardwiseError(
            f"--lora-rank is {rank}, and no layer that it adapts has a rank above {full}.\n"
            "Lower it: 8 to 64 is usual. To train every weight, leave it out."
        )


def _start(shape: Sequence[int], seed: int | None) -> TensorSource:
    """Starts a matrix as PEFT does. A is uniform, from a `seed` that all processes share. B has none, and is zero."""

    def values() -> torch.Tensor:
        if seed is None:
            return torch.zeros(shape)
        bound = 1 / math.sqrt(shape[1])
        return torch.empty(shape).uniform_(-bound, bound, generator=torch.Generator().manual_seed(seed % 2**63))

    return Computed(shape, torch.float32, values, overhead=0)
