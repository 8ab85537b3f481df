"""Changes to a spec before training: its dropout, and rows for new tokens."""

import copy
import re
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from shardwise import compat
from shardwise.compat import Config, Model
from shardwise.errors import ShardwiseError
from shardwise.model.spec import ModelSpec
from shardwise.weights.derived import WithRows
from shardwise.weights.sources import MemoryTensor, TensorSource

_DROPOUT = re.compile(r"dropout|pdrop|layerdrop")
_SPREAD = 0.01  # of new rows around the mean, relative to the old rows' spread


def dropout_rates(config: Config) -> dict[str, float]:
    settings = vars(config.get_text_config(decoder=not config.is_encoder_decoder) if config.sub_configs else config)
    return {name: rate for name, rate in settings.items() if _DROPOUT.search(name) and type(rate) in (int, float)}


def with_dropout(spec: ModelSpec, rate: float, kept: Collection[str] = ()) -> ModelSpec:
    """Sets every dropout rate but those that are `kept`."""
    config = copy.deepcopy(spec.config)
    for part in (config, *filter(None, (getattr(config, name) for name in config.sub_configs))):
        for name in dropout_rates(part).keys() - kept:
            if hasattr(part, name) and not (rate and name.endswith("layerdrop")):  # layerdrop skips blocks
                compat.set_attributes(part, {name: rate or type(getattr(part, name))()})  # MPT's must be an int
    return replace(spec, config=config)


def token_matrices(model: Model) -> list[str]:
    """The names of the embeddings and the head, which have a row for each token."""
    weights = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    return [name for name, weight in model.named_parameters(remove_duplicate=False) if weight in weights]


def resized(config: Config, rows: int) -> Config:
    config = copy.deepcopy(config)
    (config.get_text_config(decoder=True) if config.sub_configs else config).vocab_size = rows
    return config


def with_tokens(spec: ModelSpec, ids: range, seed: int) -> ModelSpec:
    """New tokens' rows start near the mean row. Spare rows are used first, and the embedding is never shrunk."""
    model = spec.skeleton()
    names = token_matrices(model)
    rows = spec.sources[names[0]].length
    if not ids:
        return spec
    if ids.start > rows:
        raise ShardwiseError(
            f"The tokenizer has {ids.start} tokens, and the model only {rows}. Use the model's own --tokenizer."
        )
    generator = torch.Generator().manual_seed(seed)
    grown = {
        source: WithRows(source, ids, _near_mean(source, ids, generator), source.dtype)
        for source in dict.fromkeys(spec.sources[name] for name in names)
    }
    larger = replace(spec.replacing(grown), config=resized(spec.config, max(rows, ids.stop)))
    sources = dict(larger.sources)
    for name, tensor in larger.skeleton().state_dict().items():  # a bias on the logits grows too
        if name in sources and sources[name].shape != tensor.shape:
            bias = sources[name].read()
            extra = bias.mean(-1, keepdim=True).expand(*bias.shape[:-1], tensor.shape[-1] - bias.shape[-1])
            sources[name] = MemoryTensor(torch.cat([bias, extra], -1))
    return replace(larger, sources=sources)


def _near_mean(source: TensorSource, ids: range, generator: torch.Generator) -> Tensor:
    total, squares = torch.zeros(2, source.shape[1], dtype=torch.float64)
    for start, tile in source.tiles():
        used = tile[: max(ids.start - start, 0)].to("cpu", torch.float32)
        total += used.sum(0)
        squares += used.square().sum(0)
    mean = total / ids.start
    spread = (squares / ids.start - mean.square()).clamp(min=0).sqrt()
    return torch.addcmul(mean, spread, torch.randn(len(ids), len(mean), generator=generator), value=_SPREAD).float()
