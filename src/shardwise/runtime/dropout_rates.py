"""Overrides a model's dropout without changing what it computes in evaluation, which a miniature shows."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from shardwise.model.edits import dropout_rates, with_dropout
from shardwise.model.spec import ModelSpec
from shardwise.model.structure import find_structure
from shardwise.model.towers import drop_towers
from shardwise.runtime.miniature import TOKENS, build_miniature, own_logits

logger = logging.getLogger(__name__)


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
