"""Measures what saving a model in fewer bits loses, on the first rows of each matrix."""

import logging
import math

import torch
from torch import Tensor

from shardwise.model.quantise import as_stored, scheme_in
from shardwise.model.spec import ModelSpec
from shardwise.weights.derived import PlusProduct
from shardwise.weights.experts import Stacked
from shardwise.weights.sources import Computed, TensorSource, Transposed

logger = logging.getLogger(__name__)

_SAMPLED_ROWS = 64
_NEGLIGIBLE = 1e-6  # as a relative error; going from bfloat16 to float16 rounds only the tiniest weights


def report_rounding(
    exact: ModelSpec, written: ModelSpec, dtype: torch.dtype, *, packed: bool, adapted: ModelSpec | None = None
) -> None:
    """`written` is saved in `dtype`, apart from its quantised matrices if `packed`.

    The error is given as a share of an adapter's update if there is one, and otherwise of the weights. If the
    adapter was merged into `exact` earlier, `adapted` is a spec that still has its update apart.
    """
    scheme = scheme_in(written) if packed else None
    if dtype == torch.float32 and scheme is None:
        return
    firsts = {name: _first_matrix(each) for name, each in (adapted or exact).sources.items()}
    updates = {name: each for name, each in firsts.items() if isinstance(each, PlusProduct)}
    # Tensors that are converted on each read are left out, as they can only be read whole.
    matrices = {each: name for name, each in exact.sources.items() if each.shape[1:] and not isinstance(each, Computed)}
    lost = whole = 0.0
    for name in updates or matrices.values():
        source, saved = _first_matrix(exact.sources[name]), written.sources[name]
        stored = as_stored(saved) if packed else None
        flipped = stored is not None and isinstance(saved, Transposed)  # it is quantised along the other dimension
        rows = _sample(source.transposed() if flipped else source)
        lost += _squares((rows.to(dtype).float() if stored is None else _sample(stored)) - rows)
        if updates:
            left, right = updates[name].left, updates[name].right
            rows = right.T[: len(rows)] @ left.T if flipped else left[: len(rows)] @ right
        whole += _squares(rows)
    if not whole or lost <= _NEGLIGIBLE**2 * whole:
        return
    kind = f"{scheme.bits} bits" if scheme else str(dtype).removeprefix("torch.")
    error = 100 * math.sqrt(lost / whole)
    remedy = "--save-dtype float32" + " without quantising" * (scheme is not None)
    if updates:
        logger.warning(
            "Rounding the merged weights to %s makes an error of %.0f%% of the adapter's own update. "
            "The adapter itself is exact, and so is %s.",
            *(kind, error, remedy),
        )
    else:
        logger.warning(
            "Rounding the weights to %s makes an error of %.2g%% of their size, which can undo a small fine-tuning "
            "update. %s is exact.",
            *(kind, error, remedy),
        )


def _first_matrix(source: TensorSource) -> TensorSource:
    return source.expert(0) if isinstance(source, Stacked) else source


def _sample(source: TensorSource) -> Tensor:
    count = _SAMPLED_ROWS if len(source.shape) == 2 else 1
    return source.rows(0, min(source.length, count)).to("cpu", torch.float32)


def _squares(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values)) ** 2
