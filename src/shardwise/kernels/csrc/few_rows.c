// y = x W + bias for a few rows of x. Memory bandwidth is the limit, so W is read once, in place, in the
// dtype and order that it is stored in. Sums are float32.
#include "matrix.h"

// A tile of ROWS x WIDTH vector sums fills the registers.
#define ROWS 4
#define WIDTH (LANES == 16 ? 6 : 3)
#define MAX_WIDTH 6
#define BAND 16 // rows of an [in, out] weight that are swept together

INLINE const char *address(const struct matrix *m, enum dtype dtype, int64_t index) {
    return m->data + index * size_of(dtype);
}

// [out, in]: dot products of `rows` rows of x with `width` rows of W that lie `gap` rows apart.
// Rows far apart are separate sequential streams, which memory serves faster than one.
INLINE void dot_tile(int rows, int width, enum dtype dtype, const struct product *p, int64_t row,
                     int64_t output, int64_t gap) {
    const struct matrix *m = &p->weight;
    const float *x = p->x + row * p->inputs;
    // With several passes over these rows of W, each pass prefetches its share of the next rows.
    int64_t passes = CEILING(p->rows, ROWS), step = LANES * size_of(dtype) / passes;
    int64_t gap_bytes = gap * m->stride * size_of(dtype), row_bytes = m->stride * size_of(dtype);
    const char *ahead = m->data + output * row_bytes;
    ahead += passes == 1 ? LOOKAHEAD : row_bytes + row / ROWS * row_bytes / passes;
    floats sums[ROWS][MAX_WIDTH], w[MAX_WIDTH];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int c = 0; c < width; c++) sums[r][c] = (floats){0};

    int64_t i = 0;
    for (; i + LANES <= p->inputs; i += LANES, ahead += step) {
        UNROLL for (int c = 0; c < width; c++) {
            __builtin_prefetch(ahead + c * gap_bytes, 0, 2);
            w[c] = load(address(m, dtype, (output + c * gap) * m->stride + i), dtype);
        }
        UNROLL for (int r = 0; r < rows; r++) {
            floats values = load(x + r * p->inputs + i, FLOAT32);
            UNROLL for (int c = 0; c < width; c++) sums[r][c] += values * w[c];
        }
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int c = 0; c < width; c++) {
        int64_t at = output + c * gap;
        p->y[(row + r) * p->outputs + at] = sum_lanes(sums[r][c]) + (p->bias ? p->bias[at] : 0);
    }
    if (i == p->inputs) return;
    for (int c = 0; c < width; c++) {
        floats rest = load_part(address(m, dtype, (output + c * gap) * m->stride + i), dtype, p->inputs - i);
        for (int r = 0; r < rows; r++)
            p->y[(row + r) * p->outputs + output + c * gap] +=
                sum_lanes(rest * load_part(x + r * p->inputs + i, FLOAT32, p->inputs - i));
    }
}

INLINE void dot_outputs(enum dtype dtype, const struct product *p, int64_t first, int64_t end) {
    int64_t gap = (end - first) / (p->rows == 1 ? MAX_WIDTH : WIDTH);
    for (int64_t output = first; output < first + gap; output++) {
        if (p->rows == 1) dot_tile(1, MAX_WIDTH, dtype, p, 0, output, gap);
        else for (int64_t row = 0; row < p->rows; row += ROWS)
            FOR_ROWS(p->rows - row, dot_tile, WIDTH, dtype, p, row, output, gap)
    }
    for (int64_t output = first + gap * (p->rows == 1 ? MAX_WIDTH : WIDTH); output < end; output++)
        for (int64_t row = 0; row < p->rows; row++) dot_tile(1, 1, dtype, p, row, output, 0);
}

// [in, out]: adds one band of W's rows to `width` vectors of outputs, for `rows` rows of x.
INLINE void sweep_tile(int rows, int width, enum dtype dtype, const struct product *p, int64_t row,
                       int64_t output, int64_t band) {
    const struct matrix *m = &p->weight;
    float *y = p->y + row * p->outputs + output;
    floats sums[ROWS][WIDTH], w[WIDTH];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int c = 0; c < width; c++)
        sums[r][c] = load(y + r * p->outputs + c * LANES, FLOAT32);
    for (int64_t i = band; i < MIN(band + BAND, p->inputs); i++) {
        UNROLL for (int c = 0; c < width; c++) {
            int64_t index = i * m->stride + output + c * LANES;
            __builtin_prefetch(address(m, dtype, index + BAND * m->stride), 0, 2);
            w[c] = load(address(m, dtype, index), dtype);
        }
        UNROLL for (int r = 0; r < rows; r++) {
            floats value = broadcast(p->x[(row + r) * p->inputs + i]);
            UNROLL for (int c = 0; c < width; c++) sums[r][c] += value * w[c];
        }
    }
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int c = 0; c < width; c++)
        *(floats *)(y + r * p->outputs + c * LANES) = sums[r][c];
}

INLINE void sweep_outputs(enum dtype dtype, const struct product *p, int64_t first, int64_t end) {
    for (int64_t row = 0; row < p->rows; row++)
        for (int64_t output = first; output < end; output++)
            p->y[row * p->outputs + output] = p->bias ? p->bias[output] : 0;
    int64_t output = first;
    for (int64_t band = 0; band < p->inputs; band += BAND) {
        for (output = first; output + WIDTH * LANES <= end; output += WIDTH * LANES)
            for (int64_t row = 0; row < p->rows; row += ROWS)
                FOR_ROWS(p->rows - row, sweep_tile, WIDTH, dtype, p, row, output, band)
        for (; output + LANES <= end; output += LANES)
            for (int64_t row = 0; row < p->rows; row++) sweep_tile(1, 1, dtype, p, row, output, band);
    }
    for (int64_t i = 0; output < end && i < p->inputs; i++) {
        floats rest = load_part(address(&p->weight, dtype, i * p->weight.stride + output), dtype, end - output);
        for (int64_t row = 0; row < p->rows; row++)
            for (int64_t c = 0; c < end - output; c++)
                p->y[row * p->outputs + output + c] += p->x[row * p->inputs + i] * rest[c];
    }
}

void few_rows(const struct product *product, int64_t first, int64_t end) {
    const struct product p = *product;
    if (p.inputs_first) FOR_PLAIN(p.weight.dtype, sweep_outputs, &p, first, end)
    else FOR_PLAIN(p.weight.dtype, dot_outputs, &p, first, end)
}
