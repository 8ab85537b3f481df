"""Builds a model of the same architecture and settings, small enough to run in milliseconds."""

import copy

import torch
from torch import Tensor, nn

from shardwise import compat
from shardwise.compat import Config, Model
from shardwise.model.spec import ModelSpec
from shardwise.model.structure import Structure, find_structure
from shardwise.model.towers import drop_towers

TOKENS = list(range(5, 28))
_MOST_PARAMETERS = 4_000_000
_VOCABULARY = 32


def build_miniature(spec: ModelSpec, structure: Structure | None = None) -> Model:
    """Its random weights are large enough that a wrong position, mask or bias visibly changes the output."""
    structure = structure or find_structure(drop_towers(spec.skeleton()), spec.sources)
    config = copy.deepcopy(spec.config)
    for part in compat.text_configs(config):  # towers are built without weights, so they may stay large
        compat.keep_blocks(part, range(_blocks_needed(part, structure)))
        compat.narrow_config(part, _VOCABULARY)
    miniature = drop_towers(compat.build_empty(spec.model_class, config, torch.float32))
    if sum(parameter.numel() for parameter in miniature.parameters()) > _MOST_PARAMETERS:
        raise ValueError("its sizes have names that are not known here")
    generator = torch.Generator().manual_seed(0)
    for module in miniature.modules():
        for name, empty in module.named_parameters(recurse=False):
            values = torch.randn(empty.shape, generator=generator)
            if empty.ndim > 1:
                values *= 0.7 if isinstance(module, nn.Embedding) else max(empty.shape[-2:]) ** -0.5
            else:
                values = 0.2 * values + (name == "weight")
            module.register_parameter(name, nn.Parameter(values))
    compat.use_attention(miniature, "eager")
    return miniature


def own_logits(miniature: Model, prompt: list[int], reply: list[int]) -> Tensor:
    """Runs the model's own forward, without a cache. A decoder that has an encoder starts from the first of TOKENS."""
    inputs = {"input_ids": prompt + reply}
    if miniature.config.is_encoder_decoder:
        inputs = {"input_ids": prompt, "decoder_input_ids": [TOKENS[0], *reply]}
    tensors = {name: torch.tensor([ids]).to(miniature.device) for name, ids in inputs.items()}
    logits: Tensor = miniature(**tensors, use_cache=False).logits
    return logits


def _blocks_needed(config: Config, structure: Structure) -> int:
    """Counts the first blocks that hold one of each kind, by its shapes and its settings. It is at least 2."""
    settings = dict(enumerate(compat.block_settings(config)))
    first: dict[object, int] = {}
    for unit in structure.blocks:
        at = int(number) if (number := unit.name.rpartition(".")[2]).isdigit() else 0
        first.setdefault((unit.stack, settings.get(at), tuple(weight.shape for weight in unit.weights)), at)
    return max([1, *first.values()]) + 1
