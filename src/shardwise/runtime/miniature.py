"""Builds a model of the same architecture that runs in milliseconds, and asks it what a config does not say."""

import copy
import logging
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardwise import compat
from shardwise.compat import Config, Model
from shardwise.errors import ShardwiseError, first_line
from shardwise.model.edits import dropout_rates, with_dropout
from shardwise.model.quantise import quantised_part
from shardwise.model.spec import ModelSpec
from shardwise.model.structure import Structure, find_structure
from shardwise.model.towers import drop_towers
from shardwise.runtime.layers.experts import use_sourced_experts

TOKENS = list(range(5, 28))
_MOST_PARAMETERS = 4_000_000
_VOCABULARY = 32
_TOLERANCE = 0.01  # of the norm
logger = logging.getLogger(__name__)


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


def fault_on(device: str, spec: ModelSpec, *, trains: bool) -> str | None:
    """Says how the device fails with this model's stored dtypes or its miniature. Returns None if it passes."""
    packed = filter(None, map(quantised_part, spec.sources.values()))
    dtypes = {part.dtype for source in packed for part in source.parts.values()}
    trials: dict[str, Callable[[str], Tensor]] = {f"{dtype} weights": partial(_widened, dtype) for dtype in dtypes}
    trials[f"a miniature {spec.model_class.__name__}"] = partial(_miniatures_results, spec, trains)
    for name, trial in trials.items():
        try:
            found, expected = trial(device).cpu(), trial("cpu")
        except Exception as error:  # a back end can raise anything for an operation or a dtype that it lacks
            return f"{name} raised {type(error).__name__}: {first_line(error).rstrip('.')}"
        if not (found - expected).norm() <= _TOLERANCE * expected.norm():
            return f"{name} gave other numbers than on the CPU"
    return None


def _widened(dtype: torch.dtype, device: str) -> Tensor:
    return torch.tensor([1.0, 2.0, 4.0]).to(dtype).to(device).float()


def _miniatures_results(spec: ModelSpec, trains: bool, device: str) -> Tensor:
    """Returns the logits, followed by the weights' gradients if the job trains."""
    miniature = build_miniature(spec).eval().to(device)
    use_sourced_experts(miniature)
    with torch.set_grad_enabled(trains):
        logits = own_logits(miniature, TOKENS[:6], TOKENS[6:11])
        if trains:
            logits.square().mean().backward()
    gradients = [weight.grad for weight in miniature.parameters() if weight.grad is not None]
    return torch.cat([each.detach().flatten() for each in (logits, *gradients)])


def with_safe_dropout(spec: ModelSpec, rate: float) -> ModelSpec:
    """A rate that evaluation also uses as a scale, as NLLB-MoE's `moe_token_dropout` is, keeps its value."""
    scales = _scales(spec, rate)
    if scales and rate:
        logger.warning("--dropout leaves %s as it is, because the model also scales by it.", ", ".join(sorted(scales)))
    return replace(with_dropout(spec, rate, scales), undropped=frozenset() if rate else scales)


def _scales(spec: ModelSpec, rate: float) -> frozenset[str]:
    """Finds the rates that would change the logits in evaluation, if they were set to this one."""
    parts = (spec.config, *filter(None, (getattr(spec.config, name) for name in spec.config.sub_configs)))
    names = {name for part in parts for name, own in dropout_rates(part).items() if own != rate}
    if not names:
        return frozenset()
    structure = find_structure(drop_towers(spec.skeleton()), spec.sources)

    @torch.no_grad()
    def logits(changed: set[str]) -> Tensor:
        miniature = build_miniature(with_dropout(spec, rate, names - changed) if changed else spec, structure)
        return own_logits(miniature, TOKENS[:4], TOKENS[4:8])

    def matter(changed: set[str]) -> bool:
        return not torch.allclose(logits(changed), before, 1e-5, 1e-6)

    try:
        before = logits(set())
        return frozenset(name for name in names if matter({name})) if matter(names) else frozenset()
    except Exception:  # an architecture can raise anything when given a small config; what is saved is still checked
        logger.debug("No miniature of %s could be run.", spec.name, exc_info=True)
        return frozenset()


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
        apart = {model.get_output_embeddings(), *(each.kv_b_proj for each in compat.latent_attentions(model))}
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
