"""Every use of transformers' private or changing interfaces. A new version breaks here first."""

import copy
import inspect
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import cache_utils, core_model_loading, initialization, masking_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.utils import cached_file, has_file

# transformers' objects are typed too loosely to check, and these names say which one is meant.
Model = Any
Config = Any
Tokenizer = Any

ATTENTION = "shardwise"

_BUILDING = threading.RLock()


@contextmanager
def _patched_for_this_thread(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """torch's hooks and transformers' `no_init_weights` would also reach the layers that other threads make."""
    original, thread = getattr(owner, name), threading.get_ident()

    def either(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    setattr(owner, name, either)
    try:
        yield
    finally:
        setattr(owner, name, original)


def build_empty(model_class: Any, config: Config, dtype: torch.dtype) -> Model:
    """A model with meta parameters and real buffers, since no checkpoint has the rotary tables."""

    def register_on_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and not parameter.is_meta:
            parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        register(module, name, parameter)

    with _BUILDING, ExitStack() as patches:
        register = nn.Module.register_parameter
        patches.enter_context(_patched_for_this_thread(nn.Module, "register_parameter", register_on_meta))
        skipped = [(nn.init, name) for name in initialization.TORCH_INIT_FUNCTIONS]
        for owner, name in [*skipped, (transformers.PreTrainedModel, "init_weights")]:
            patches.enter_context(_patched_for_this_thread(owner, name, lambda *_, **__: None))
        model = model_class._from_config(copy.deepcopy(config), dtype=dtype)
        model.tie_weights()
    for name, parameter in model.named_parameters():  # such as T5's `wo` under float16
        if any(re.search(pattern, name) for pattern in model._get_dtype_plan(dtype)):
            parameter.data = parameter.data.float()
    return model.eval()


def stays_wide(model: Model, name: str) -> bool:
    """Such as T5's `wo`, which transformers neither narrows nor quantises."""
    return any(f".{module}." in f".{name}" for module in model._keep_in_fp32_modules or ())


def model_class_for(config: Config, name: str, revision: str | None, trust_remote_code: bool) -> Any | None:
    """The class with a language-model head for this config, if there is one."""
    seq2seq = transformers.AutoModelForSeq2SeqLM
    causal = transformers.AutoModelForCausalLM
    auto = seq2seq if config.is_encoder_decoder else causal
    remote = (getattr(config, "auto_map", None) or {}).get(auto.__name__)
    if remote and trust_remote_code:
        return transformers.dynamic_module_utils.get_class_from_dynamic_module(remote, name, revision=revision)
    return auto._model_mapping.get(type(config), None)


def attention_name(model: Model) -> str:
    return str(model.config._attn_implementation)


def use_attention(model: Model, name: str) -> None:
    # Submodels, such as T5's stacks, hold copies of the config.
    for module in model.modules():
        if isinstance(getattr(module, "config", None), transformers.PreTrainedConfig):
            module.config._attn_implementation = name


def register_attention(attend: Callable[..., Any], make_mask: Callable[..., Any]) -> None:
    transformers.AttentionInterface.register(ATTENTION, attend)
    masking_utils.AttentionMaskInterface.register(ATTENTION, make_mask)


def boolean_mask(arguments: Mapping[str, Any]) -> Tensor | None:
    """[rows, 1, queries, keys] from a mask function's arguments; None if it is plain causal or full."""
    mask: Tensor | None = masking_utils.sdpa_mask(**arguments)
    return mask


def whole_mask(arguments: Mapping[str, Any]) -> Tensor:
    mask: Tensor = masking_utils.sdpa_mask(
        **{**arguments, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    )
    return mask


def is_plain_causal(rule: object) -> bool:
    return rule is masking_utils.causal_mask_function


@cache
def _arguments(forward: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def accepts(model: Model, argument: str) -> bool:
    return argument in _arguments(type(model).forward)


def cache_argument(model: Model) -> str | None:
    """What this model calls its cache, in its arguments and its outputs."""
    return next((name for name in ("cache", "past_key_values", "cache_params") if accepts(model, name)), None)


def is_reorderable(found: object) -> bool:
    return isinstance(found, cache_utils.Cache)


def has_only_key_value_layers(config: Config) -> bool:
    """Whether keys and values are all that the model keeps between steps."""
    kinds = {type(layer) for layer in cache_utils.DynamicCache(config=config).layers}
    return kinds <= {cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer}


@dataclass(frozen=True)
class Conversion:
    """Stored tensors that become one or more of the model's by stacking, splitting or permuting."""

    converter: Any
    name: str
    keys: list[tuple[str, str]]
    """Each stored key, and the converter's pattern that it matched."""

    def run(self, model: Model, fetch: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.keys:
            converter.add_tensor(self.name, key, pattern, fetch(key))
        made = converter.convert(self.name, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def translate_keys(model: Model, keys: Iterable[str]) -> tuple[dict[str, str], list[Conversion]]:
    """The model's name for each stored key that is only renamed, and the conversions for the rest."""
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, core_model_loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, core_model_loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    state, prefix = model.state_dict(), model.base_model_prefix
    names: dict[str, str] = {}
    conversions: dict[str, Conversion] = {}
    for key in sorted(keys, key=core_model_loading.dot_natural_key):
        name, pattern = core_model_loading.rename_source_key(key, renamings, converters, prefix, state)
        if name not in state:
            names[key] = key if key in state else name
        elif pattern is None:
            names[key] = name
        else:
            conversions.setdefault(name, Conversion(by_pattern[pattern], name, [])).keys.append((key, pattern))
    return names, list(conversions.values())


def stored_keys(model: Model, names: Sequence[str]) -> dict[str, str]:
    """The key under which published checkpoints store each name. Converted tensors keep their name."""
    state = model.state_dict()
    reverted = core_model_loading.revert_weight_conversion(model, {name: state[name] for name in names})
    renamed = {id(tensor): key for key, tensor in reverted.items()}
    return {name: renamed.get(id(state[name]), name) for name in names}


def save_own_code(model: Model, folder: Path) -> None:
    if type(model).__module__.startswith("transformers_modules"):
        transformers.dynamic_module_utils.custom_object_save(model, folder)


def may_be_unused(model: Model, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected or ())


def may_be_absent(model: Model, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())


def initial_value(model: Model, name: str) -> Tensor:
    owner, _, attribute = name.rpartition(".")
    module = copy.deepcopy(model.get_submodule(owner)).to_empty(device="cpu")
    model._init_weights(module)
    value: Tensor = getattr(module, attribute)
    return value


def with_library_defaults(generation_config: Any) -> Any:
    filled = copy.deepcopy(generation_config)
    for key, value in filled._get_default_generation_params().items():
        if getattr(filled, key, None) is None:
            setattr(filled, key, value)
    return filled


def logits_processors(model: Model, config: Any, start: int, prompt: Tensor, end_tokens: Sequence[int]) -> Any:
    """The processors that `generate` would use for one prompt whose decoder holds `start` tokens."""
    config._eos_token_tensor = torch.tensor(end_tokens) if end_tokens else None
    return model._get_logits_processor(config, input_ids_seq_length=start, encoder_input_ids=prompt, device="cpu")


def rotary_modules(model: Model) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, "original_max_seq_len")]


def reset_rotary(rotary: Any) -> None:
    """Dynamic scaling caches the frequencies of the longest sequence so far. This brings the original ones back."""
    for name in [name for name in vars(rotary) if name.endswith("max_seq_len_cached")]:
        if getattr(rotary, name) > rotary.original_max_seq_len:
            setattr(rotary, name, rotary.original_max_seq_len)
            prefix = name.removesuffix("max_seq_len_cached")
            setattr(rotary, f"{prefix}inv_freq", getattr(rotary, f"{prefix}original_inv_freq"))


def drops_cache_for_long_rope(model: Model) -> bool:
    """Whether `generate` reads the whole sequence again once it outgrows LongRoPE's short factors, as for Phi-3."""
    setting = "original_max_position_embeddings"
    hook = inspect.unwrap(type(model).prepare_inputs_for_generation)
    return setting in hook.__code__.co_names and hasattr(model.config, setting)


@contextmanager
def rotary_as_if_at(model: Model, position: int) -> Iterator[None]:
    """Rotary modules choose their scaling by the highest position in a pass. This adds one, and cuts it off again."""

    def extend(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": nn.functional.pad(kwargs["position_ids"], (0, 1), value=position)}
        return (args[0], nn.functional.pad(args[1], (0, 1), value=position), *args[2:]), kwargs

    def cut(_: nn.Module, _args: object, tables: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(table[:, :-1] for table in tables)  # cos and sin, as [rows, positions, size]

    with ExitStack() as hooks:
        for rotary in rotary_modules(model):
            hooks.enter_context(rotary.register_forward_pre_hook(extend, with_kwargs=True))
            hooks.enter_context(rotary.register_forward_hook(cut))
        yield


def unsupported_generation(config: Config) -> str | None:
    """What this model's own `prepare_inputs_for_generation` does that changes its tokens, and that we do not."""
    return {
        "xlm": "appends a mask token in every step",
        "xlnet": "appends a dummy token and a permutation mask in every step",
        "cpmant": "passes the whole sequence beside its cache in every step",
        "musicgen_decoder": "delays each of its audio codebooks",
        "musicgen_melody_decoder": "delays each of its audio codebooks",
    }.get(config.model_type)


def hub_has(name: str, filename: str, revision: str | None) -> bool:
    """Without downloading it. Offline, this says whether it is in the cache."""
    return bool(has_file(name, filename, revision=revision))


def hub_is_unreachable(name: str, filename: str, revision: str | None) -> bool:
    """For a file that `hub_file` did not find, which gives None both when it is absent and when we are offline."""
    try:
        cached_file(name, filename, revision=revision)
    except OSError as error:
        return isinstance(error.__cause__, FileNotFoundError)  # huggingface_hub's LocalEntryNotFoundError
    return False


def hub_file(name: str, filename: str, revision: str | None) -> str | None:
    """The local copy of a hub model's file, downloaded if need be. None if the model has no such file."""
    found: str | None = cached_file(name, filename, revision=revision, _raise_exceptions_for_missing_entries=False)
    return found
