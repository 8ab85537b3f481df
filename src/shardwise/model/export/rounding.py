"""Measures what saving a model in fewer bits loses, on the first rows of each matrix."""

import logging
import math

import torch
from torch import Tensor

from shardwise.model.quantise import as_stored, scheme_in
from shardwise.model.save_dtypes import SaveDtype, saved_dtypes
from shardwise.model.spec import ModelSpec
from shardwise.weights.derived import PlusProduct
from shardwise.weights.experts import Stacked
from shardwise.weights.sources import Computed, TensorSource, Transposed

logger = logging.getLogger(__name__)

_SAMPLED_ROWS = 64
_NEGLIGIBLE = 1e-6  # as a relative error; going from bfloat16 to float16 rounds only the tiniest weights


def report_rounding(
    exact: ModelSpec, written: ModelSpec, dtype: SaveDtype, *, packed: bool, adapted: ModelSpec | None = None
) -> None:
    """`written` is saved in `dtype`, apart from its quantised matrices if `packed`.

    The error is given as a share of an adapter's update if there is one, and otherwise of the weights. If the
    adapter was merged into `exact` earlier, `adapted` is a spec that still has its update apart.
    """
    scheme = scheme_in(written) if packed else None
    if dtype in (None, torch.float32) and scheme is None:
        return
    firsts = {name: _first_matrix(each) for name, each in (adapted or exact).sources.items()}
    updates = {name: each for name, each in firsts.items() if isinstance(each, PlusProduct)}
    # Tensors that are converted on each read are left out, as they can only be read whole.
    matrices = {each: name for name, each in exact.sources.items() if each.shape[1:] and not isinstance(each, Computed)}
    dtypes = saved_dtypes(written, dtype)
    lost = lost_in_float16 = whole = 0.0
    for name in updates or matrices.values():
        source, saved = _first_matrix(exact.sources[name]), written.sources[name]
        stored = as_stored(saved) if packed else None
        flipped = stored is not None and isinstance(saved, Transposed)  # it is quantised along the other dimension
        rows = _sample(source.transposed() if flipped else source)
        lost += _squares((rows.to(dtypes[saved]).float() if stored is None else _sample(stored)) - rows)
        lost_in_float16 += _squares(rows.half().float() - rows)
        if updates:
            left, right = updates[name].left, updates[name].right
            rows = right.T[: len(rows)] @ left.T if flipped else left[: len(rows)] @ right
        whole += _squares(rows)
    if not whole or lost <= _NEGLIGIBLE**2 * whole:
        return
    kind = f"{scheme.bits} bits" if scheme else str(dtype).removeprefix("torch.")
    error = 100 * math.sqrt(lost / whole)
    if updates:
        loss = f"the merged weights to {kind} makes an error of {error:.0f}% of the adapter's own update"
    else:
        loss = f"the weights to {kind} makes an error of {error:.2g}% of their size, which can undo a small update"
    remedy = f"--save-dtype auto{' without quantising' if scheme else ''} is exact"
    remedy += ", and so is serving the adapter beside its base." if updates else "."
    if scheme is None and dtype == torch.bfloat16 and lost_in_float16 < lost:
        less = 100 * math.sqrt(lost_in_float16 / whole)
        remedy = f"--save-dtype float16 is as small, and its error is {less:.2g}%. {remedy}"
    logger.warning("Rounding %s. %s", loss, remedy)


def _first_matrix(source: TensorSource) -> TensorSource:
    return source.expert(0) if isinstance(source, Stacked) else source


def _sample(source: TensorSource) -> Tensor:
    count = _SAMPLED_ROWS if len(source.shape) == 2 else 1
    return source.rows(0, min(source.length, count)).to("cpu", torch.float32)


def _squares(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values)) ** 2
