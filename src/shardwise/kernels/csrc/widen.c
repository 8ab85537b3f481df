// Converts rows to float32: a tile for another kernel, or a matrix for a product that a BLAS library does better.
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
    struct cursor c = cursor_at(dtype, &m, row, column);
    for (int64_t end = column + count; column < end; column += block_length(dtype), next_block(dtype, &c)) {
        float factors[16] __attribute__((aligned(64)));
        prefetch_after(dtype, &c);
        read_factors(dtype, &c, &factors);
        UNROLL for (int run = 0; run < block_length(dtype) / RUN; run++, to += RUN) {
            floats values[VECTORS];
            float scale = decode(dtype, &m, &table, &c, column, run, factors, values) * unit_of(dtype);
            EACH_VECTOR(v) *(floats *)(to + v * LANES) = values[v] * scale;
        }
    }
}

void widen_row(const struct matrix *m, int64_t row, int64_t column, int64_t count, float *to) {
    if (is_packed(m->dtype)) FOR_PACKED(m->dtype, widen_packed, *m, row, column, count, to)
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
