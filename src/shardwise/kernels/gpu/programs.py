"""The kernels' code. Triton compiles each for its constants, such as a matrix's `Form`, and drops other branches."""

import triton
import triton.language as tl
from triton.language import constexpr


@triton.jit
def _field(rows, runs, lanes, factor: constexpr, index: constexpr):
    """Loads the words that hold a run's fields, and shifts each lane's out of them."""
    field: constexpr = factor.fields[index]  # Triton 3.6 cannot pass an item of a constant.
    size: constexpr = field.words[0]
    start, shift = runs // field.block[0] * (8 * field.block[1]) + 8 * field.byte, 0 * lanes + field.bit
    for at in tl.static_range(len(field.steps)):
        start += runs // field.steps[at][0] % field.steps[at][1] * field.steps[at][2]
        shift += lanes // field.steps[at][0] % field.steps[at][1] * field.steps[at][2]
    words = rows.to(tl.pointer_type(tl.uint32 if size == 32 else tl.uint16 if size == 16 else tl.uint8)) + start // size
    bits = tl.load(words).to(tl.uint64)
    for at in tl.static_range(1, constexpr(field.words[2])):
        bits |= tl.load(words + at, start % size + field.words[1] > at * size).to(tl.uint64) << at * size
    bits = bits >> (start % size).to(tl.uint64) >> (shift.to(tl.uint64) if field.every < 8 else field.bit)
    return (bits.to(tl.int32) & (1 << field.bits) - 1) << field.to


@triton.jit
def _factor(parts, runs, form: constexpr, term: constexpr, index: constexpr):
    factor: constexpr = form.terms[term][index]
    number, lanes = tl.zeros((1, 1, 1), tl.int32), tl.arange(0, 8)[None, None, :]
    if factor.entry:
        number = tl.load(parts[factor.part] + (runs + lanes if factor.part == 0 else runs >> form.block_bits))
    for at in tl.static_range(len(factor.fields)):
        number = number | _field(parts[factor.part], runs, lanes, factor, at)
    if factor.dtype == "int8":
        number = number.to(tl.int8)
    elif factor.dtype == "float16":
        number = number.to(tl.int16).to(tl.float16, bitcast=True)
    elif factor.dtype == "float32":
        number = number.to(tl.float32, bitcast=True)
    if factor.lookup:
        number = number if factor.lookup == 1 else number * factor.lookup + lanes % factor.lookup
        number = tl.load(parts[2] + factor.first + number)
    number = (1 / number if factor.inverse else number.to(tl.float32)) * factor.times
    return number + factor.plus if factor.plus != 0 else number


@triton.jit
def _decode(parts, order, distances, expert, rows, first, WIDTH: constexpr, form: constexpr):
    """Dequantises WIDTH columns of some rows, as [rows, runs, 8 lanes]. Columns past the last repeat the last run."""
    rows = (rows if order is None else tl.load(order + rows)).to(tl.int64)[:, None, None]
    runs = tl.minimum(first // 8 + tl.arange(0, WIDTH // 8), form.columns // 8 - 1)[None, :, None] * 8
    starts, total = (), 0.0
    for at in tl.static_range(3):
        start = rows % form.height // (1 if at == 0 else form.block_rows) * form.strides[at]
        if distances is not None:
            start += 16 * tl.load(distances + (expert * form.rows + rows) // form.height * 3 + at)
        pointers = (parts[at].to(tl.pointer_type(tl.uint8)) + start).to(parts[at].dtype)
        starts = starts + (pointers,)  # type: ignore[assignment]  # noqa: RUF005
    for term in tl.static_range(len(form.terms)):
        value = 1.0
        for at in tl.static_range(len(form.terms[term])):
            value = value * _factor(starts, runs, form, term, at)
        total += value
    return total


@triton.jit
def dequantise(y, parts, order, count, form: constexpr, N: constexpr, K: constexpr):
    """Writes `count` rows to y: the first ones, or those that `order` lists."""
    rows, first = tl.program_id(0).to(tl.int64) * N + tl.arange(0, N), tl.program_id(1) * K
    numbers = _decode(parts, order, None, 0, tl.minimum(rows, count - 1), first, K, form).reshape(N, K)
    columns = first + tl.arange(0, K)[None, :]
    tl.store(y + rows[:, None] * form.columns + columns, numbers, (rows < count)[:, None] & (columns < form.columns))


@triton.jit
def product(
    y, x, bias, choices, bounds, count, parts, order, distances,
    form: constexpr, TRANSPOSED: constexpr, REPEATS: constexpr, M: constexpr, N: constexpr, K: constexpr,
):  # fmt: skip
    """Computes N outputs of one group of y's rows, M rows and K inputs at a time. A row of x serves REPEATS of them.

    With `bounds`, a group is an expert's stretch of the rows that `choices` lists. With `choices` alone, it is one row,
    and they give its expert. With neither, it is all `count` rows.
    """
    INPUTS: constexpr = form.rows if TRANSPOSED else form.columns
    OUTPUTS: constexpr = form.columns if TRANSPOSED else form.rows
    group, outputs = tl.program_id(1).to(tl.int64), tl.program_id(0) * N + tl.arange(0, N)
    expert, first, end = group, group, group + count
    if bounds is not None:
        first, end = tl.load(bounds + group), tl.load(bounds + group + 1)
    elif choices is not None:
        expert, end = tl.load(choices + group), group + 1
    kept = tl.minimum(outputs, OUTPUTS - 1)
    while first < end:
        rows = first + tl.arange(0, M)
        live = (rows < end)[:, None]
        rows = (rows if bounds is None else tl.load(choices + tl.minimum(rows, end - 1)))[:, None]
        total = tl.zeros((N, K // 8) if M == 1 else (M, N), tl.float32)
        for at in range(0, INPUTS, K):
            inputs = at + tl.arange(0, K)
            given = tl.load(x + rows // REPEATS * INPUTS + inputs[None, :], live & (inputs < INPUTS)[None, :], 0.0)
            if TRANSPOSED:
                inputs = tl.minimum(inputs, INPUTS - 1)
                weights = _decode(parts, order, distances, expert, inputs, tl.program_id(0) * N, N, form).reshape(K, N)
            else:
                weights = _decode(parts, order, distances, expert, kept, at, K, form)
            if M == 1:
                total += tl.sum(weights * given.reshape(1, K // 8, 8).to(tl.float32), 2)
            else:
                weights = weights if TRANSPOSED else weights.reshape(N, K).trans()
                total = tl.dot(given, weights.to(given.dtype), total, input_precision="ieee")
        sums = tl.sum(total, 1)[None, :] if M == 1 else total
        if bias is not None:
            sums += tl.load(bias + expert * OUTPUTS + kept)[None, :]
        tl.store(y + rows * OUTPUTS + outputs[None, :], sums, live & (outputs < OUTPUTS)[None, :])
        first += M


@triton.jit
def gate(y, x, slope, cubic, limit, shift, INNER: constexpr, ALTERNATING: constexpr, N: constexpr):
    """Applies `struct activation` of mixture.c to N outputs of a row."""
    row, at = tl.program_id(0).to(tl.int64) * INNER, tl.program_id(1) * N + tl.arange(0, N)
    gates = x + 2 * row + (2 * at if ALTERNATING else at)
    g, u = tl.load(gates, at < INNER).to(tl.float32), tl.load(gates + (1 if ALTERNATING else INNER), at < INNER)
    g, u = tl.minimum(g, limit, tl.PropagateNan.ALL), tl.clamp(u.to(tl.float32), -limit, limit, tl.PropagateNan.ALL)
    tl.store(y + row + at, g * tl.sigmoid(g * (slope + cubic * g * g)) * (u + shift), at < INNER)


@triton.jit
def _cached(rows, at, live, dtype: constexpr, WIDTH: constexpr):
    """Loads numbers of some slots' rows. In an 8-bit cache their scales follow them, as in `int8_cache.py`."""
    numbers = tl.load(rows + at, live, 0)
    if rows.dtype.element_ty == tl.int8:
        low = rows + WIDTH + at // 16 * 2  # A row of odd width leaves a scale unaligned, so it is read by the byte.
        scales = (tl.load(low, live, 0).to(tl.int32) & 255) << 16 | tl.load(low + 1, live, 0).to(tl.int32) << 24
        numbers = (numbers.to(tl.float32) * scales.to(tl.float32, bitcast=True)).to(dtype)
    return numbers


@triton.jit
def attend_tiles(
    means, logs, query, stored, slots, owners, bias, scale, SOFTCAP: constexpr, HEADS: constexpr, KEY_HEADS: constexpr,
    BIAS_HEADS: constexpr, STRIDE: constexpr, WIDTH: constexpr, SIZE: constexpr, VALUE_SIZE: constexpr, TILE: constexpr,
):  # fmt: skip
    """Attends to one tile of slots for 16 heads that share keys. It leaves their results and their log-sum-exps."""
    GROUP: constexpr = HEADS // KEY_HEADS
    tile, key_head, members = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2) * 16 + tl.arange(0, 16)
    heads, live = (key_head * GROUP + tl.minimum(members, GROUP - 1))[:, None], (members < GROUP)[:, None]
    listed = tl.load(slots + tile * TILE + tl.arange(0, TILE))
    keys = stored + (listed[:, None] * KEY_HEADS + key_head) * STRIDE
    queries = query + (tl.load(owners + tile) * HEADS + heads) * SIZE
    scores = tl.zeros((16, TILE), tl.float32)
    for first in range(0, SIZE, 32):
        at = first + tl.arange(0, 32)[None, :]
        key = _cached(keys, at, at < SIZE, query.dtype.element_ty, WIDTH)
        scores = tl.dot(tl.load(queries + at, at < SIZE, 0.0).to(key.dtype), key.trans(), scores, "ieee")
    scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * SOFTCAP if SOFTCAP > 0 else scores * scale
    if bias is not None:
        scores += tl.load(bias + (tile * BIAS_HEADS + heads % BIAS_HEADS) * TILE + tl.arange(0, TILE)[None, :])
    scores = tl.where((listed == 0)[None, :] | (scores < -1e30), -1e30, scores)  # A hidden tile stays finite.
    highest = tl.max(scores, 1, keep_dims=True)
    weights = tl.exp(scores - highest)
    total = tl.sum(weights, 1, keep_dims=True)
    tl.store(logs + tile * HEADS + heads, highest + tl.log(total), live)
    for first in range(0, VALUE_SIZE, 32):
        at = first + tl.arange(0, 32)[None, :]
        value = _cached(keys, WIDTH - VALUE_SIZE + at, at < VALUE_SIZE, query.dtype.element_ty, WIDTH)
        mean = tl.dot(weights.to(value.dtype), value, input_precision="ieee") / total
        tl.store(means + (tile * HEADS + heads) * VALUE_SIZE + at, mean, live & (at < VALUE_SIZE))


@triton.jit
def join_tiles(y, means, logs, bounds, sinks, HEADS: constexpr, SIZE: constexpr, N: constexpr):
    """Joins the tiles of one row and head, for N of its numbers. The sink is a first tile, whose values are zeros."""
    row, head, at = tl.program_id(0), tl.program_id(1), tl.program_id(2) * N + tl.arange(0, N)
    first, end = tl.load(bounds + row), tl.load(bounds + row + 1)
    highest = -3e38 if sinks is None else tl.load(sinks + head)
    total, summed = 1.0, tl.zeros((N,), tl.float32)
    while first < end:
        tiles = first + tl.arange(0, 64)
        log = tl.load(logs + tiles * HEADS + head, tiles < end, -3e38)
        mean = tl.load(means + (tiles * HEADS + head)[:, None] * SIZE + at, (tiles < end)[:, None] & (at < SIZE), 0.0)
        top = tl.maximum(highest, tl.max(log))
        weights, kept = tl.exp(log - top), tl.exp(highest - top)
        total, summed = total * kept + tl.sum(weights), summed * kept + tl.sum(weights[:, None] * mean, 0)
        highest, first = top, first + 64
    tl.store(y + (row * HEADS + head) * SIZE + at, summed / total, at < SIZE)
