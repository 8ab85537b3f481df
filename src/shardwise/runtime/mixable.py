"""Finds the layers in which each token of a pass can have its own adapter."""

import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardwise import compat
from shardwise.errors import ShardwiseError
from shardwise.model.spec import ModelSpec
from shardwise.runtime.miniature import TOKENS, build_miniature


def mixable_layers(spec: ModelSpec) -> Callable[[str], bool]:
    """Returns a test of a layer's name. It passes linear layers that get all of a pass's tokens, row after row.

    The head gets only some of the tokens, and a latent's projection gets those of earlier passes too.
    """
    ids, verdicts = torch.tensor(TOKENS[:6]).view(2, 3), dict[str, bool]()
    kind = partial(re.sub, r"\d+(?=\.)", "")  # a miniature has only the first blocks

    def watch(name: str, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        verdicts[name] &= inputs[0].shape[:-1] in (ids.shape, (ids.numel(),))

    try:
        model = build_miniature(spec)
        apart = {model.get_output_embeddings(), *map(compat.latent_projection, compat.latent_attentions(model))}
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear | Conv1D) and layer not in apart:
                verdicts[kind(name)] = True
                layer.register_forward_pre_hook(partial(watch, kind(name)))
        model(ids, use_cache=False, **{"decoder_input_ids": ids} if spec.config.is_encoder_decoder else {})
    except Exception as error:  # an architecture can raise anything when given a small config
        raise ShardwiseError(
            f"Adapters cannot share {spec.name}, because a small copy of it does not run.\n"
            "Give an adapter as the model, and leave out --lora-modules."
        ) from error
    return lambda name: verdicts.get(kind(name), False)
