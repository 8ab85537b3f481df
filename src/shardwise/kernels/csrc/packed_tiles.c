// y = x W + bias for a packed W, in either order, and up to some tens of rows of x.
// Each small tile of W is widened once, into the nearest cache, and multiplied by all the rows there.
#include "matrix.h"

#define ROWS 4
#define TILE (LANES == 16 ? 4 : 3) // rows of W
#define LENGTH 1024                // numbers of each

// Padded, so that its rows map to different cache sets.
typedef float tile[TILE][LENGTH + 16] __attribute__((aligned(64)));

static void start_from_bias(const struct product *p, int64_t first, int64_t end) {
    for (int64_t row = 0; row < p->rows; row++)
        for (int64_t output = first; output < end; output++)
            p->y[row * p->outputs + output] = p->bias ? p->bias[output] : 0;
}

// [out, in]: adds the dot products of `rows` rows of x with the tile's first `count` rows, which lie `gap` apart in W.
INLINE void dot_tile(int rows, const struct product *p, const float *x, tile w, int64_t length, float *y, int count,
                     int64_t gap) {
    floats sums[ROWS][TILE];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int t = 0; t < TILE; t++) sums[r][t] = (floats){0};
    for (int64_t i = 0; i < length; i += LANES) {
        floats weights[TILE];
        UNROLL for (int t = 0; t < TILE; t++) weights[t] = load(w[t] + i, FLOAT32);
        UNROLL for (int r = 0; r < rows; r++) {
            floats values = load(x + r * p->inputs + i, FLOAT32);
            UNROLL for (int t = 0; t < TILE; t++) sums[r][t] += values * weights[t];
        }
    }
    UNROLL for (int t = 0; t < TILE; t++)
        if (t < count) UNROLL for (int r = 0; r < rows; r++) y[r * p->outputs + t * gap] += sum_lanes(sums[r][t]);
}

static void dot_outputs(const struct product *p, int64_t first, int64_t end) {
    tile w;
    int64_t gap = CEILING(end - first, TILE);
    for (int64_t output = first; output < first + gap; output++)
        for (int64_t input = 0; input < p->inputs; input += LENGTH) {
            int64_t length = MIN(LENGTH, p->inputs - input), count = 0;
            for (int t = 0; t < TILE; t++) {
                widen_row(&p->weight, MIN(output + t * gap, end - 1), input, length, w[t]);
                count += output + t * gap < end;
            }
            for (int64_t row = 0; row < p->rows; row += ROWS) {
                const float *x = p->x + row * p->inputs + input;
                FOR_ROWS(p->rows - row, dot_tile, p, x, w, length, p->y + row * p->outputs + output, count, gap)
            }
        }
}

// [in, out]: adds the tile's rows to y, each times its input.
static void sweep_outputs(const struct product *p, int64_t first, int64_t end) {
    tile w;
    for (int64_t output = first; output < end; output += LENGTH)
        for (int64_t input = 0; input < p->inputs; input += TILE) {
            int64_t length = MIN(LENGTH, end - output), count = MIN(TILE, p->inputs - input);
            for (int t = 0; t < TILE; t++)
                if (t < count) widen_row(&p->weight, input + t, output, length, w[t]);
                else memset(w[t], 0, sizeof w[t]);
            for (int64_t row = 0; row < p->rows; row++) {
                floats x[TILE], *y = (floats *)(p->y + row * p->outputs + output);
                const float *inputs = p->x + row * p->inputs + input;
                UNROLL for (int t = 0; t < TILE; t++) x[t] = broadcast(t < count ? inputs[t] : 0);
                for (int64_t i = 0; i < length; i += LANES, y++) {
                    floats sum = *y;
                    UNROLL for (int t = 0; t < TILE; t++) sum += x[t] * load(w[t] + i, FLOAT32);
                    *y = sum;
                }
            }
        }
}

void packed_tiles(const struct product *product, int64_t first, int64_t end) {
    const struct product p = *product;
    start_from_bias(&p, first, end);
    if (p.inputs_first) sweep_outputs(&p, first, end);
    else dot_outputs(&p, first, end);
}
