"""Reports what saving a model loses: to fewer bits, measured on the first rows of each matrix, and to a merge."""

import logging
import math

import torch
from torch import Tensor

from shardwise.model.save_dtypes import SaveDtype, saved_dtypes
from shardwise.model.spec import ModelSpec
from shardwise.weights.derived import PlusProduct
from shardwise.weights.sources import Computed, TensorSource, Transposed

logger = logging.getLogger(__name__)

_SAMPLED_ROWS = 64
_NEGLIGIBLE = 1e-6  # as a relative error; going from bfloat16 to float16 rounds only the tiniest weights


def report_rounding(
    exact: ModelSpec, written: ModelSpec, dtype: SaveDtype, adapted: ModelSpec | None = None, done: tuple[str, ...] = ()
) -> None:
    """`written` is saved in `dtype`. If rounding is `done` already, that says to what, and how to avoid it.

    The error is given as a share of an adapter's update if there is one, and otherwise of the weights. If the
    adapter was merged into `exact` earlier, `adapted` is a spec that still has its update apart.
    """
    if dtype in (None, torch.float32) and not done:
        return
    firsts = {name: _first_matrix(each) for name, each in (adapted or exact).sources.items()}
    updates = {name: each for name, each in firsts.items() if isinstance(each, PlusProduct)}
    # Tensors that are converted on each read are left out, as they can only be read whole.
    matrices = {each: name for name, each in exact.sources.items() if each.shape[1:] and not isinstance(each, Computed)}
    dtypes = saved_dtypes(written, dtype)
    lost = lost_in_float16 = whole = 0.0
    for name in updates or matrices.values():
        rows, saved = first_rows(exact.sources[name], written.sources[name])
        lost += float(rows.dist(saved.to(dtypes[written.sources[name]]).float())) ** 2
        lost_in_float16 += float(rows.dist(rows.half().float())) ** 2
        if updates:
            update = updates[name].transposed() if _is_flipped(written.sources[name]) else updates[name]
            rows = update.left[: len(rows)] @ update.right
        whole += float(torch.linalg.vector_norm(rows)) ** 2
    if not whole or lost <= _NEGLIGIBLE**2 * whole:
        return
    kind, exactly = done or (str(dtype).removeprefix("torch."), "--save-dtype auto")
    error = 100 * math.sqrt(lost / whole)
    if updates:
        loss = f"the merged weights to {kind} makes an error of {error:.0f}% of the adapter's own update"
    else:
        loss = f"the weights to {kind} makes an error of {error:.2g}% of their size, which can undo a small update"
    remedy = f"{exactly} is exact" + (", and so is serving the adapter beside its base." if updates else ".")
    if kind == "bfloat16" and lost_in_float16 < lost:
        less = 100 * math.sqrt(lost_in_float16 / whole)
        remedy = f"--save-dtype float16 is as small, and its error is {less:.2g}%. {remedy}"
    logger.warning("Rounding %s. %s", loss, remedy)


def report_merge(into: str, where: str, stored: str | None, together: float, apart: float) -> None:
    """Gives the losses of a merged model, and of the base in the `stored` format with its adapter apart."""
    logger.warning(
        "The adapter is merged into %s. On %s the merged model's loss is %.4f, and that of the %s base with its "
        "adapter %.4f: %+.4f apart.",
        *(into, where, together, stored, apart, together - apart),
    )


def first_rows(exact: TensorSource, saved: TensorSource) -> list[Tensor]:
    """Samples a tensor and its saved form alike, along the dimension that the saved one is stored by."""
    both = (_first_matrix(each).transposed() if _is_flipped(saved) else _first_matrix(each) for each in (exact, saved))
    return [each.rows(0, min(each.length, 1 if each.shape[2:] else _SAMPLED_ROWS)).cpu().float() for each in both]


def _first_matrix(source: TensorSource) -> TensorSource:
    return source.expert(0) if len(source.shape) == 3 else source


def _is_flipped(source: TensorSource) -> bool:
    return isinstance(_first_matrix(source), Transposed)
