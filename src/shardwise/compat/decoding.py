"""What a model's forward takes, its caches, and the parts of `generate` that we use."""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from shardwise.compat.aliases import Config, Model
from shardwise.compat.patching import set_attributes
from shardwise.compat.wrappers import FAMILIES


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


def with_library_defaults(generation_config: Any) -> Any:
    filled = copy.deepcopy(generation_config)
    defaults = filled._get_default_generation_params()
    set_attributes(filled, {key: value for key, value in defaults.items() if getattr(filled, key, None) is None})
    return filled


def logits_processors(model: Model, config: Any, start: int, prompt: Tensor, end_tokens: Sequence[int]) -> Any:
    """The processors that `generate` would use for one prompt whose decoder holds `start` tokens."""
    config._eos_token_tensor = torch.tensor(end_tokens, device=prompt.device) if end_tokens else None
    return model._get_logits_processor(
        config, input_ids_seq_length=start, encoder_input_ids=prompt, device=prompt.device
    )


def unsupported_generation(config: Config) -> str | None:
    """What this model's own `prepare_inputs_for_generation` does that changes its tokens, and that we do not."""
    reason: str | None = FAMILIES["unsupported_generation"].get(config.model_type)
    return reason
