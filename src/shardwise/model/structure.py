"""What a model is made of, found from its modules rather than from its family."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardwise import compat
from shardwise.compat import Config, Model
from shardwise.errors import ShardwiseError
from shardwise.model.towers import inside
from shardwise.weights.sources import TILE_BYTES, MemoryTensor, TensorSource

NEW_ROWS = "new_rows"
"""The name of the parameter in which LoRA trains new tokens' rows."""
_LINEAR = (nn.Linear, Conv1D)


@dataclass(frozen=True)
class Weight:
    names: tuple[str, ...]
    """A tied weight has several names."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    """The dtype that it computes in."""
    stored_dtype: torch.dtype
    trained: bool
    tiled: bool
    """Whether it is only ever read a few rows at a time, so that streaming needs no whole copy."""
    on_host: bool
    """Whether the caller holds it in host memory already."""
    overhead: int
    quantisable: bool = False
    """Whether transformers would quantise it: a linear layer's own matrix, other than the head's."""
    packed_bytes: int | None = None
    """Its size if it is quantised, and otherwise None."""
    active_experts: int = 0
    """If it is a stack of experts, how many of them a token uses."""
    grouped: bool = False
    """Whether it is a frozen stack whose chosen experts one kernel can multiply."""

    @cached_property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def matrix_count(self) -> int:
        """The numbers in one product: one expert's, if it is a stack."""
        return self.count // self.shape[0] if self.active_experts else self.count

    @property
    def active_count(self) -> int:
        """The numbers that one token uses."""
        return self.matrix_count * (self.active_experts or 1)

    @property
    def streamable(self) -> bool:
        return len(self.shape) > 1 and not self.trained

    @property
    def offloadable(self) -> bool:
        """Whether it is a trained matrix of the model's own. Adapters and new tokens' rows are too small to move."""
        added = ".lora_" in self.names[0] or self.names[0].endswith(NEW_ROWS)
        return len(self.shape) > 1 and self.trained and self.count > 0 and not added

    def held_bytes(self, widen: bool) -> int:
        return self.packed_bytes or self.count * self.held_dtype(widen).itemsize

    def held_dtype(self, widen: bool) -> torch.dtype:
        """The dtype in memory. A frozen matrix keeps the file's narrower dtype, unless the plan says to `widen` it."""
        narrower = self.stored_dtype.itemsize < self.dtype.itemsize
        return self.stored_dtype if narrower and self.streamable and not widen else self.dtype


@dataclass(frozen=True)
class Unit:
    """Modules that are placed together: one block, or the modules that share a weight."""

    modules: tuple[str, ...]
    weights: tuple[Weight, ...]
    buffer_bytes: int
    stack: str | None
    """The name of the module list that it belongs to, if it is a block."""
    lookup_only: bool
    """Whether it is an embedding that is not tied to the head, so that a pass reads only a few of its rows."""
    loose: bool
    """Whether it is a bare tensor, which the model's code between the blocks uses without calling a module."""

    @property
    def name(self) -> str:
        return self.modules[0]

    @cached_property
    def experts(self) -> "Unit":
        """Its frozen stacks of experts, under the names of their modules. They can be stored apart from the rest."""
        stacks = tuple(weight for weight in self.weights if weight.active_experts and not weight.trained)
        modules = dict.fromkeys(name.rpartition(".")[0] for weight in stacks for name in weight.names)
        return replace(self, modules=tuple(modules), weights=stacks)

    @cached_property
    def dense(self) -> "Unit":
        """The unit without its frozen stacks of experts."""
        return replace(self, weights=tuple(weight for weight in self.weights if weight not in self.experts.weights))

    @cached_property
    def drafted(self) -> tuple[Weight, ...]:
        """The matrices that a self draft copies in 4 bits. It reads the others where they are."""
        matrices = (each for each in self.weights if each.streamable and each.tiled and len(each.shape) == 2)
        return () if self.lookup_only else tuple(matrices)

    @property
    def gathered_alone(self) -> bool:
        """Whether FSDP2 or ZeRO-3 can gather its weights for its own forward only, and free them afterwards."""
        return len(self.modules) == 1 and not self.loose and (self.stack is not None or self.lookup_only)


@dataclass(frozen=True)
class Structure:
    units: tuple[Unit, ...]
    head: str | None
    encoder: str | None
    vocabulary: int
    width: int
    heads: int
    key_value_width: int
    """How many key and value elements one block caches for one token."""
    experts_per_token: int
    context: int | None
    """The most tokens that the model can see, if it has a limit."""
    rope_rescale_from: float
    """Past this length, rotary positions depend on the longest sequence in the pass."""

    @property
    def is_encoder_decoder(self) -> bool:
        return self.encoder is not None

    @cached_property
    def blocks(self) -> tuple[Unit, ...]:
        return tuple(unit for unit in self.units if unit.stack is not None)

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(weight for unit in self.units for weight in unit.weights)

    @property
    def parameters(self) -> int:
        return sum(weight.count for weight in self.weights)

    @cached_property
    def active_parameters(self) -> int:
        return sum(weight.active_count for weight in self.weights)

    @property
    def tile_bytes(self) -> int:
        """The largest tile of any matrix, in float32. Several small experts can be read as one."""
        largest = max((each.count for each in self.weights if each.tiled and len(each.shape) > 1), default=0)
        return min(TILE_BYTES, 4 * largest)

    @cached_property
    def untied(self) -> "Structure":
        """The same model with a head that is a unit of its own, and has a copy of any weight that it shares."""
        tied = next((unit for unit in self.units if self.head in unit.modules and unit.modules[1:]), None)
        if tied is None or any(unit.loose for unit in self.units):  # A loose bias may be added to the logits.
            return self

        def part(modules: list[str], lookup_only: bool) -> Unit:
            own = (replace(each, names=tuple(n for n in each.names if inside(n, modules))) for each in tied.weights)
            weights = tuple(weight for weight in own if weight.names)
            return replace(tied, modules=tuple(modules), weights=weights, lookup_only=lookup_only)

        embedding = part([name for name in tied.modules if name != self.head], True)
        units = (embedding if unit is tied else unit for unit in self.units)
        return replace(self, units=(*units, part([str(self.head)], False)))

    def in_encoder(self, unit: Unit) -> bool:
        return self.encoder is not None and unit.name.startswith(self.encoder + ".")


def find_structure(model: Model, sources: Mapping[str, TensorSource], *, experts: bool = True) -> Structure:
    """Without `experts`, the model's own code computes its experts, so a stack is a weight like any other."""
    config = model.config.get_text_config(decoder=True)
    names = {module: name for name, module in model.named_modules()}
    head = model.get_output_embeddings()
    vocabulary, width = model.get_input_embeddings().weight.shape
    width = getattr(config, "hidden_size", None) or width
    layers = list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]
    heads = _largest(layers, "num_attention_heads") or 1
    head_size = _largest(layers, "head_dim") or width // heads
    key_heads = _largest(layers, "num_key_value_heads") or heads
    context, rope_rescale_from = _lengths(config)
    active = compat.active_experts(model, layers[0])
    counts = [len(getattr(module, name)) for module in model.modules() for name in compat.expert_stacks(module)]
    if counts and active > max(counts):
        raise ShardwiseError(
            f"The model's config sends each token to {active} experts, but a block has at most {max(counts)}.\n"
            "Correct that number in config.json, or download the model again."
        )
    return Structure(
        units=tuple(_units(model, sources, active if experts else 0)),
        head=names.get(head),
        encoder=names[model.get_encoder()] if model.config.is_encoder_decoder else None,
        vocabulary=head.out_features if isinstance(head, nn.Linear) else vocabulary,
        width=width,
        heads=heads,
        key_value_width=2 * key_heads * head_size,
        experts_per_token=active,
        context=context,
        rope_rescale_from=rope_rescale_from,
    )


def _largest(layers: list[Config], name: str) -> int:
    """The largest value of a config setting that may be absent, or differ from layer to layer."""
    settings = [getattr(layer, name, None) or 0 for layer in layers]
    return int(max(max(each) if isinstance(each, list | tuple) else each for each in settings))


def _lengths(config: Config) -> tuple[int | None, float]:
    names = ("max_position_embeddings", "max_seq_len")
    context = next((limit for name in names if (limit := getattr(config, name, None)) and limit > 0), None)
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if context and settings.get("rope_type") == "dynamic":
            return int(context * settings["factor"]), context
        if settings.get("rope_type") == "longrope":
            return context, settings["original_max_position_embeddings"]
    return context, math.inf


def _is_stack(module: nn.Module, members: Sequence[nn.Module]) -> bool:
    alike = isinstance(module, nn.Sequential) and len({type(member) for member in members}) == 1
    return (isinstance(module, nn.ModuleList) or alike) and bool(members) and all(m._modules for m in members)


def _parts(module: nn.Module, towers: Sequence[str], name: str = "") -> Iterator[tuple[str, str | None, list[Tensor]]]:
    """Each block, each other module that holds tensors and each loose tensor, with its stack and tensors."""
    prefix = f"{name}." if name else ""
    children = {prefix + own: child for own, child in module.named_children() if prefix + own not in towers}
    holds_tower = any(tower.startswith(prefix) for tower in towers)
    lists = (isinstance(each, nn.ModuleList) or _is_stack(each, list(each.children())) for each in module.modules())
    if _is_stack(module, list(children.values())):
        for block_name, block in children.items():
            yield block_name, name, [*block.parameters(), *block.buffers()]
    elif name and not holds_tower and not any(lists):
        if tensors := [*module.parameters(), *module.buffers()]:
            yield name, None, tensors
    else:
        for own, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if prefix + own not in towers:
                yield prefix + own, None, [tensor]
        for child_name, child in children.items():
            yield from _parts(child, towers, child_name)


def block_names(model: Model) -> list[str]:
    """Returns the names of the blocks outside the towers."""
    return [name for name, stack, _ in _parts(model, compat.tower_names(model)) if stack is not None]


def _units(model: Model, sources: Mapping[str, TensorSource], active_experts: int) -> list[Unit]:
    modules = dict(model.named_modules(remove_duplicate=False))
    head, towers = model.get_output_embeddings(), compat.tower_names(model)
    aliases: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not inside(name, towers):
            aliases.setdefault(parameter, []).append(name)

    def owners(names: tuple[str, ...]) -> list[nn.Module]:
        return [modules[name.rpartition(".")[0]] for name in names]

    def describe(parameter: Tensor) -> Weight:
        names = tuple(aliases[parameter])
        source, holder = sources[names[0]], owners(names)[0]
        is_stack = names[0].rpartition(".")[2] in compat.expert_stacks(holder) or (
            ".lora_" in names[0] and names[0].endswith((".left", ".right")) and parameter.ndim == 3
        )
        active = min(active_experts, len(parameter)) if is_stack else 0
        is_tiled = all(type(owner) in _LINEAR or isinstance(owner, nn.Embedding) for owner in owners(names))
        is_own_matrix = len(names) == 1 and parameter.ndim == 2 and type(holder) in _LINEAR
        return Weight(
            names=names,
            shape=tuple(parameter.shape),
            dtype=parameter.dtype,
            stored_dtype=source.dtype,
            trained=parameter.requires_grad,
            tiled=bool(active) or is_tiled,
            on_host=isinstance(source, MemoryTensor) and source.tensor.is_cpu,
            overhead=source.overhead,
            quantisable=is_own_matrix and holder is not head and not compat.stays_wide(model, names[0]),
            packed_bytes=None if parameter.requires_grad else source.packed_bytes,
            active_experts=active,
            grouped=bool(active) and compat.has_usual_experts(holder) and not parameter.requires_grad,
        )

    units: list[Unit] = []
    for name, stack, tensors in _parts(model, towers):
        weights = tuple(describe(tensor) for tensor in tensors if tensor in aliases)
        matrices = [weight for weight in weights if len(weight.shape) > 1]
        lookup = all(isinstance(owner, nn.Embedding) for weight in matrices for owner in owners(weight.names))
        buffer_bytes = sum(tensor.nbytes for tensor in tensors if tensor not in aliases)
        unit = Unit((name,), weights, buffer_bytes, stack, lookup and bool(matrices), name not in modules)
        tied = next((other for other in units if set(other.weights) & set(weights)), None)
        if tied is None:
            units.append(unit)
            continue
        units[units.index(tied)] = replace(
            tied,
            modules=(*tied.modules, name),
            weights=tuple(dict.fromkeys(tied.weights + weights)),
            buffer_bytes=tied.buffer_bytes + buffer_bytes,
            lookup_only=tied.lookup_only and unit.lookup_only,
        )
    return units


def length_limit(structure: Structure, max_length: int | None, usual: int) -> int:
    if max_length is None:
        return min(structure.context or usual, usual)
    if structure.context is not None and max_length > structure.context:
        raise ShardwiseError(
            f"--max-length is {max_length}, and the model's context holds {structure.context}. Lower it."
        )
    return max_length


def prompt_limit(structure: Structure, length: int, completion: int) -> int:
    """Lowers a limit on prompts so that the context has room for GRPO's completion too."""
    if structure.context is None:
        return length
    if structure.context <= completion:
        raise ShardwiseError(
            f"--max-completion-length {completion} leaves no room for a prompt in the model's context of "
            f"{structure.context}. Lower it."
        )
    return length if structure.is_encoder_decoder else min(length, structure.context - completion)
