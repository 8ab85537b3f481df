// y = x W^T + bias for a packed W and up to four rows of x: a step of decoding. Others go to packed_tiles.c.
// The codes are decoded in registers, and x stays float32, so the result is that of the dequantised matrix.
#include "packed.h"

#define MOST_ROWS 4
#define SUMS (LANES == 16 ? 4 : 2) // at least; with fewer rows of x, several rows of W are read together

INLINE int streams_for(int rows) { return CEILING(SUMS, rows); }

// `sum` and the dot product of a run, lane by lane.
INLINE floats add_run(enum dtype dtype, floats sum, const float *x, const floats w[VECTORS], float scale) {
    int short_chain = has_factors(dtype) && VECTORS == 2; // there is no scale, and adding to `sum` delays little
    floats run = load(x, FLOAT32) * w[0];
    if (short_chain) run += sum;
    UNROLL for (int v = 1; v < VECTORS; v++) run += load(x + v * LANES, FLOAT32) * w[v];
    if (short_chain) return run;
    return sum + run * scale;
}

INLINE void dot_tile(int rows, enum dtype dtype, const struct product *p, const struct table *table,
                     const int64_t outputs[SUMS]) {
    const int streams = streams_for(rows);
    struct cursor at[SUMS];
    const float *x[MOST_ROWS];
    floats sums[SUMS][MOST_ROWS];
    UNROLL for (int r = 0; r < rows; r++) x[r] = p->x + (r < 3 ? r : p->rows - 1) * p->inputs; // three count as four
    UNROLL for (int s = 0; s < streams; s++) {
        at[s] = cursor_at(dtype, &p->weight, outputs[s], 0);
        UNROLL for (int r = 0; r < rows; r++) sums[s][r] = (floats){0};
    }
    for (int64_t column = 0; column < p->inputs; column += block_length(dtype)) {
        float factors[SUMS][16] __attribute__((aligned(64)));
        UNROLL for (int s = 0; s < streams; s++) {
            prefetch_after(dtype, at + s);
            read_factors(dtype, at + s, factors + s);
        }
        UNROLL for (int run = 0; run < block_length(dtype) / RUN; run++) UNROLL for (int s = 0; s < streams; s++) {
            floats w[VECTORS];
            float scale = decode(dtype, &p->weight, table, at + s, column, run, factors[s], w);
            UNROLL for (int r = 0; r < rows; r++)
                sums[s][r] = add_run(dtype, sums[s][r], x[r] + column + run * RUN, w, scale);
        }
        UNROLL for (int s = 0; s < streams; s++) next_block(dtype, at + s);
    }
    UNROLL for (int s = 0; s < streams; s++) UNROLL for (int r = 0; r < rows; r++) {
        float sum = sum_lanes(sums[s][r]) * unit_of(dtype) + (p->bias ? p->bias[outputs[s]] : 0);
        p->y[(r < 3 ? r : p->rows - 1) * p->outputs + outputs[s]] = sum;
    }
}

// Rows of W that lie far apart are separate sequential streams, which memory serves faster than one.
INLINE void dot_outputs(enum dtype dtype, int rows, const struct product *p, int64_t first, int64_t end) {
    const struct table table = table_for(dtype, &p->weight);
    int64_t gap = CEILING(end - first, streams_for(rows)), outputs[SUMS];
    for (int64_t output = first; output < first + gap; output++) {
        UNROLL for (int s = 0; s < SUMS; s++) outputs[s] = MIN(output + s * gap, end - 1); // the last may be repeated
        dot_tile(rows, dtype, p, &table, outputs);
    }
}

#define WORK_FUNCTION(name, rows)                                                                          \
    static void name(const void *job, int64_t part, int64_t parts) {                                       \
        const struct product p = *(const struct product *)job;                                             \
        int64_t first = p.outputs * part / parts, end = p.outputs * (part + 1) / parts;                    \
        FOR_PACKED(p.weight.dtype, dot_outputs, rows, &p, first, end)                                      \
    }
WORK_FUNCTION(one_row, 1)
WORK_FUNCTION(two_rows, 2)
WORK_FUNCTION(four_rows, 4)

static work_function work_for(const struct product *p) {
    // The baseline build has only the first of these, which halves the time to compile it.
    if (p->inputs_first || p->rows > (LANES == 4 ? 1 : MOST_ROWS)) return packed_tiles_work;
#if LANES == 8
    if (p->rows == 1 && p->inputs <= MOST_ARRANGED && suits_one_row_avx2(p->weight.dtype)) return one_row_avx2_work;
#endif
    return p->rows == 1 || LANES == 4 ? one_row : p->rows == 2 ? two_rows : four_rows;
}

void packed_rows(const float *x, const struct matrix *weight, const float *bias, float *y, int64_t rows,
                 int64_t inputs, int64_t outputs, int64_t inputs_first, int64_t threads) {
    struct product p = {x, *weight, bias, y, rows, inputs, outputs, inputs_first};
    run_in_parallel(work_for(&p), &p, threads);
}
