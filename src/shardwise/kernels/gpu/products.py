"""Multiplies on a GPU by a packed matrix or by chosen experts, or dequantises, each in one launch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.kernels.encoding import LANES, Factor, encoding_of
from shardwise.kernels.gpu import launch
from shardwise.kernels.matrix import PLAIN_DTYPES, Matrix, PackedMatrix
from shardwise.machine.capabilities import capabilities, sent

MOST_ROWS = 64
"""For more rows than this, a matrix is dequantised and torch multiplies."""
# A program takes this many rows, outputs and inputs at a time.
_ONE_ROW, _FEW_ROWS, _MANY_ROWS = (1, 8, 512), (16, 32, 64), (64, 32, 64)


@dataclass(frozen=True)
class Form:
    """What a kernel is compiled for. The rows are those of one piece of `height` rows, or of several."""

    terms: tuple[tuple[Factor, ...], ...]
    rows: int
    columns: int
    height: int
    strides: tuple[int, ...]
    """Counts the bytes between the rows of the codes, the scales and the table."""
    block_rows: int
    block_bits: int


def routed(chosen: Tensor, experts: int) -> tuple[Tensor, ...]:
    """Lists each choice's expert. If many share experts, it lists the choices by expert, with each one's bounds."""
    choices = chosen.long().contiguous().flatten()
    if len(choices) <= experts:
        return (choices,)
    ordered, rows = choices.sort()
    return rows, torch.searchsorted(ordered, torch.arange(experts + 1, device=chosen.device))


@dataclass(frozen=True)
class DeviceMatrix:
    """A matrix, or a stack of experts, as the kernels take it. It does not keep the experts after the first alive."""

    form: Form
    parts: tuple[Tensor, ...]
    transposed: bool
    order: Tensor | None = None
    """Row `i` is the stored row `order[i]`."""
    distances: Tensor | None = None
    """For each piece of each expert, how far its parts lie from `parts`, in units of 16 bytes."""

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if x.numel() <= MOST_ROWS * x.shape[-1] and not self.transposed:
            return self.product(x.reshape(-1, x.shape[-1]), bias).view(*x.shape[:-1], -1)
        wide = self.dequantised(x.dtype)
        return functional.linear(x, wide.T if self.transposed else wide, None if bias is None else bias.to(x.dtype))

    def product(
        self, x: Tensor, bias: Tensor | None = None, choices: Tensor | None = None, bounds: Tensor | None = None
    ) -> Tensor:
        """Gives a row for each of x's, or for each choice that is `routed`. Successive choices may share a row of x."""
        form, count = self.form, len(x if choices is None else choices)
        groups = 1 if choices is None else count if bounds is None else len(bounds) - 1
        is_one_row = bounds is None and count == groups and not self.transposed
        is_few = count <= groups * _FEW_ROWS[0] or x.dtype is torch.float32  # A larger tile of float32 would spill.
        tile = _ONE_ROW if is_one_row else _FEW_ROWS if is_few else _MANY_ROWS
        y = x.new_empty(count, form.columns if self.transposed else form.rows)
        tensors = y, x.contiguous(), None if bias is None else bias.contiguous(), choices, bounds
        matrix = self.parts, self.order, self.distances, form, self.transposed
        grid, warps = (y.shape[1] / tile[1], groups), 8 if is_one_row else 4  # With 4, one row's kernel may spill.
        launch("product", grid, *tensors, count, *matrix, count // len(x), *tile, num_warps=warps)
        return y

    def dequantised(self, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
        """Gives these stored rows, or all of them."""
        shape = *((self.form.rows,) if rows is None else rows.shape), self.form.columns
        y, order = self.parts[0].new_empty(shape, dtype=dtype), None if rows is None else rows.contiguous()
        count, (_, height, width) = y.numel() // shape[-1], _ONE_ROW
        launch("dequantise", (count / height, shape[-1] / width), y, self.parts, order, count, self.form, height, width)
        return y


def described(matrix: Matrix | None) -> DeviceMatrix | None:
    """Returns None unless the kernels read this matrix where it is."""
    if isinstance(matrix, Tensor) and matrix.dtype in PLAIN_DTYPES and matrix.is_contiguous():
        matrix = PackedMatrix("plain", matrix, (matrix.shape[0], matrix.shape[1]))
    if not (isinstance(matrix, PackedMatrix) and matrix.suits_kernels):
        return None
    codes, scales, table, (rows, columns) = matrix.codes, matrix.scales, matrix.table, matrix.stored_shape
    if not (capabilities(codes.device).packed_products and rows):
        return None
    if scales is not None and scales.ndim == 1:  # These blocks run on from row to row.
        if columns % matrix.block[1]:
            return None
        scales = scales.view(rows, -1)
    terms = encoding_of(matrix.format, table is not None)
    word = max((field.words[0] for factor in terms[0] for field in factor.fields), default=8) // 8
    if columns % LANES or codes.data_ptr() % word or matrix.stride % word:
        return None
    others = [codes if each is None else each for each in (scales, table)]
    strides = [each.stride(0) * each.itemsize if each.ndim == 2 and len(each) > 1 else 0 for each in others]
    form = Form(terms, rows, columns, rows, (matrix.stride, *strides), *matrix.kernel_block)
    parts = (each.view(torch.uint8) if each.dtype is torch.float8_e4m3fn else each for each in (codes, *others))
    return DeviceMatrix(form, tuple(parts), matrix.transposed)


def stacked(experts: Sequence[Sequence[Matrix | None]], order: Tensor | None) -> DeviceMatrix | None:
    """Takes each expert's pieces, whose rows follow each other. Returns None unless they are all alike."""
    first, *_ = pieces = [described(piece) for expert in experts for piece in expert]
    if first is None or len(alike := [each for each in pieces if each and each.form == first.form]) < len(pieces):
        return None
    addresses = torch.tensor([[part.data_ptr() for part in each.parts] for each in alike], device="cpu")
    if ((distances := addresses - addresses[0]) % 16).any():
        return None
    device, form = first.parts[0].device, replace(first.form, rows=first.form.rows * len(experts[0]))
    order = None if order is None else sent(order, device)
    return replace(first, form=form, order=order, distances=sent(distances // 16, device))


def gated(x: Tensor, arrangement: float, *settings: float) -> Tensor:
    """Applies a gated activation, which `activation_like` has described, to [rows, 2 * inner]."""
    y = x.new_empty(len(x), inner := x.shape[1] // 2)
    launch("gate", (len(x), inner / 256), y, x, *settings, inner, arrangement == 2, 256)
    return y
