// y = x W^T + bias for a W of four bits or FP8 and up to four rows of x: a step of decoding. Others go to packed_tiles.c.
// The codes are decoded in registers, and x stays float32, so the result is that of the dequantised matrix.
#include "packed.h"

#define MOST_ROWS 4
#define SUMS (LANES == 16 ? 4 : 2) // at least; with fewer rows of x, several rows of W are read together

INLINE int streams_for(int rows) { return CEILING(SUMS, rows); }

// `sum` and the dot product of a run, lane by lane.
INLINE floats add_run(floats sum, const float *x, const floats w[VECTORS], float scale) {
    floats run = load(x, FLOAT32) * w[0];
    UNROLL for (int v = 1; v < VECTORS; v++) run += load(x + v * LANES, FLOAT32) * w[v];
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
        at[s] = cursor_at(dtype, &p->weight, outputs[s]);
        UNROLL for (int r = 0; r < rows; r++) sums[s][r] = (floats){0};
    }
    for (int64_t column = 0; column < p->inputs; column += RUN)
        UNROLL for (int s = 0; s < streams; s++) {
            floats w[VECTORS];
            float scale = decode(dtype, &p->weight, table, at + s, column, w);
            UNROLL for (int r = 0; r < rows; r++) sums[s][r] = add_run(sums[s][r], x[r] + column, w, scale);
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

INLINE void in_registers(enum dtype dtype, const struct product p, int64_t first, int64_t end) {
    if (p.rows == 1) dot_outputs(dtype, 1, &p, first, end);
    else if (p.rows == 2) dot_outputs(dtype, 2, &p, first, end);
    else dot_outputs(dtype, 4, &p, first, end);
}

void packed_rows(const struct product *p, int64_t first, int64_t end) {
    if (p->inputs_first || p->rows > MOST_ROWS) packed_tiles(p, first, end);
    else if (p->weight.dtype == FOUR_BITS) in_registers(FOUR_BITS, *p, first, end);
    else in_registers(FP8, *p, first, end);
}
