// Converts rows to float32: a tile for another kernel, or a matrix for a product that a BLAS library does better.
#include "integers.h"
#include "packed.h"

INLINE void widen_plain(enum dtype dtype, const struct matrix *m, int64_t row, int64_t column, int64_t count,
                        float *to) {
    const char *from = m->data + (row * m->stride + column) * size_of(dtype);
    int64_t k = 0;
    for (; k + LANES <= count; k += LANES) *(floats *)(to + k) = load(from + k * size_of(dtype), dtype);
    if (k < count) *(floats *)(to + k) = load_part(from + k * size_of(dtype), dtype, count - k);
}

// The matrix is a copy, or the compiler must assume that stores to `to` change it.
INLINE void widen_packed(enum dtype dtype, const struct matrix m, int64_t row, int64_t column, int64_t count,
                         float *to) {
    const struct table table = table_for(dtype, &m);
    const struct cursor c = cursor_at(dtype, &m, row);
    for (int64_t end = column + count; column < end; column += RUN, to += RUN) {
        floats values[VECTORS];
        float scale = decode(dtype, &m, &table, &c, column, values) * unit_of(dtype);
        EACH_VECTOR(v) *(floats *)(to + v * LANES) = values[v] * scale;
    }
}

// Eight numbers of a run, from its four even and four odd integers at `at`.
INLINE eight_floats eight_in_order(const struct run *run, int at) {
    const uint8_t *even = (const uint8_t *)&run->even + 2 * at, *odd = (const uint8_t *)&run->odd + 2 * at;
#if defined(__AVX2__)
    __m128i both = _mm_unpacklo_epi16(_mm_loadl_epi64((const void *)even), _mm_loadl_epi64((const void *)odd));
    return as_floats((eight_ints)_mm256_cvtepi16_epi32(both));
#else
    eight_ints both;
    UNROLL for (int i = 0; i < 8; i++) both[i] = (int16_t)u16_at((i % 2 ? odd : even) + i / 2 * 2);
    return as_floats(both);
#endif
}

static void widen_integers(const struct matrix *m, int64_t row, int64_t column, int64_t count, float *to) {
    const struct integer_format format = integer_formats[m->dtype];
    for (int64_t end = column + count; column < end; column += BLOCK) {
        struct decoded block;
        int runs = MIN(end - column, BLOCK) / RUN;
        format.decode(m, row, 1, column, runs, &block);
        for (int half = 0; half < 2 * runs; half++) {
            int group = format.group == RUN ? half / 2 : half;
            float scale = block.factors.scales[group], offset = format.has_offsets ? block.factors.offsets[group] : -0.f;
            UNROLL for (int at = 0; at < 8; at += 4, to += 8)
                *(eight_floats *)to = eight_in_order(block.runs + half / 2, half % 2 * 8 + at) * scale + offset;
        }
    }
}

void widen_row(const struct matrix *m, int64_t row, int64_t column, int64_t count, float *to) {
    if (is_integer(m->dtype)) widen_integers(m, row, column, count, to);
    else if (m->dtype == FOUR_BITS) widen_packed(FOUR_BITS, *m, row, column, count, to);
    else if (m->dtype == FP8) widen_packed(FP8, *m, row, column, count, to);
    else FOR_PLAIN(m->dtype, widen_plain, m, row, column, count, to)
}

struct widening {
    const struct matrix *from; // packed
    float *to;
    int64_t rows, columns;
};

static void widen_work(const void *job, int64_t part, int64_t parts) {
    const struct widening *w = job;
    for (int64_t row = w->rows * part / parts; row < w->rows * (part + 1) / parts; row++)
        widen_row(w->from, row, 0, w->columns, w->to + row * w->columns);
}

void widen(const struct matrix *from, float *to, int64_t rows, int64_t columns, int64_t threads) {
    struct widening w = {from, to, rows, columns};
    run_in_parallel(widen_work, &w, threads);
}
