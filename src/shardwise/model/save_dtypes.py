"""Chooses the dtype that each tensor is saved in. A `SaveDtype` of None keeps every tensor's own, which is exact."""

from collections.abc import Collection

import torch

from shardwise.model.quantise import as_stored
from shardwise.model.spec import ModelSpec
from shardwise.weights.sources import TensorSource

SaveDtype = torch.dtype | None


def save_dtype_named(name: str) -> SaveDtype:
    return None if name == "auto" else getattr(torch, name)


def saved_dtypes(spec: ModelSpec, dtype: SaveDtype) -> dict[TensorSource, torch.dtype]:
    """Tensors that transformers holds in float32 in a half-precision model, such as a router's bias, keep theirs."""
    kept: Collection[TensorSource] = ()
    if dtype in (torch.bfloat16, torch.float16):
        state = spec.skeleton(dtype).state_dict()
        kept = {source for name, source in spec.sources.items() if name in state and state[name].dtype == torch.float32}
    return {
        source: dtype if dtype and source.dtype.is_floating_point and source not in kept else source.dtype
        for source in spec.sources.values()
    }


def declared_dtype(spec: ModelSpec, dtype: SaveDtype, *, packed: bool) -> torch.dtype:
    """The dtype in config.json. Loaders convert every weight to it, so it is float32 if any update is."""
    if dtype is not None:
        return dtype
    plain = [each for each in spec.sources.values() if not (packed and as_stored(each))]
    unchanged = {each for each in spec.origin.sources.values() if not each.packed_bytes} if spec.origin else set()
    if any(each.dtype == torch.float32 and each not in unchanged for each in plain):
        return torch.float32
    own: torch.dtype = spec.config.dtype or max(plain, key=lambda each: each.nbytes).dtype
    return own
