// y = x W + bias for a few rows of x. The time goes on fetching W, so W is read once, in place, in the
// dtype and order that it is stored in. Sums are float32.
#include "vector.h"

// A tile of ROWS x WIDTH vector sums fills the registers.
#define ROWS 4
#define WIDTH (LANES == 16 ? 6 : 3)
#define MAX_WIDTH 6
#define BAND 16        // rows of an [in, out] weight that are swept together
#define LOOKAHEAD 1024 // bytes

struct product {
    const float *x; // [rows, inputs]
    const char *weight;
    const float *bias; // [outputs], or null
    float *y;          // [rows, outputs]
    int64_t rows, inputs, outputs;
    enum dtype dtype;
};

// Gives `tile` its number of rows as a constant, so that the compiler keeps the sums in registers.
#define FOR_ROWS(count, tile, ...)                                                                         \
    switch (count) {                                                                                       \
    case 1: tile(1, __VA_ARGS__); break;                                                                   \
    case 2: tile(2, __VA_ARGS__); break;                                                                   \
    case 3: tile(3, __VA_ARGS__); break;                                                                   \
    default: tile(ROWS, __VA_ARGS__);                                                                      \
    }

// [out, in]: dot products of `rows` rows of x with `width` rows of W that lie `gap` rows apart.
// Rows far apart are separate sequential streams, which memory serves faster than one.
INLINE void dot_tile(int rows, int width, enum dtype dtype, const struct product *p, int64_t row,
                     int64_t output, int64_t gap) {
    int64_t size = size_of(dtype), row_bytes = p->inputs * size, gap_bytes = gap * row_bytes;
    const float *x = p->x + row * p->inputs;
    const char *weight = p->weight + output * row_bytes;
    // With several passes over these rows of W, each pass fetches its share of the next ones.
    int64_t passes = (p->rows + ROWS - 1) / ROWS, stride = LANES * size / passes;
    const char *ahead = weight + (passes == 1 ? LOOKAHEAD : row_bytes + row / ROWS * row_bytes / passes);
    floats sums[ROWS][MAX_WIDTH], w[MAX_WIDTH];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int c = 0; c < width; c++) sums[r][c] = (floats){0};

    int64_t i = 0;
    for (; i + LANES <= p->inputs; i += LANES, ahead += stride) {
        UNROLL for (int c = 0; c < width; c++) {
            __builtin_prefetch(ahead + c * gap_bytes, 0, 2);
            w[c] = load(weight + c * gap_bytes + i * size, dtype);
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
        floats rest = load_part(weight + c * gap_bytes + i * size, dtype, p->inputs - i);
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
    int64_t size = size_of(dtype), row_bytes = p->outputs * size;
    float *y = p->y + row * p->outputs + output;
    floats sums[ROWS][WIDTH], w[WIDTH];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int c = 0; c < width; c++)
        sums[r][c] = load(y + r * p->outputs + c * LANES, FLOAT32);
    for (int64_t i = band; i < MIN(band + BAND, p->inputs); i++) {
        const char *weight = p->weight + i * row_bytes + output * size;
        UNROLL for (int c = 0; c < width; c++) {
            __builtin_prefetch(weight + BAND * row_bytes + c * LANES * size, 0, 2);
            w[c] = load(weight + c * LANES * size, dtype);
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
        floats rest = load_part(p->weight + (i * p->outputs + output) * size_of(dtype), dtype, end - output);
        for (int64_t row = 0; row < p->rows; row++)
            for (int64_t c = 0; c < end - output; c++)
                p->y[row * p->outputs + output + c] += p->x[row * p->inputs + i] * rest[c];
    }
}

// Each thread takes a run of whole vectors of outputs, and the dtype becomes a constant.
#define DEFINE_WORK(name, outputs_function)                                                                \
    static void name(const void *job, int64_t part, int64_t parts) {                                       \
        const struct product p = *(const struct product *)job;                                             \
        int64_t share = (p.outputs + parts * LANES - 1) / (parts * LANES) * LANES;                         \
        int64_t first = MIN(part * share, p.outputs), end = MIN(first + share, p.outputs);                 \
        if (p.dtype == FLOAT32) outputs_function(FLOAT32, &p, first, end);                                 \
        else if (p.dtype == FLOAT16) outputs_function(FLOAT16, &p, first, end);                            \
        else outputs_function(BFLOAT16, &p, first, end);                                                   \
    }
DEFINE_WORK(dot_work, dot_outputs)
DEFINE_WORK(sweep_work, sweep_outputs)

void few_rows(const float *x, const char *weight, const float *bias, float *y, int64_t rows, int64_t inputs,
              int64_t outputs, int64_t dtype, int64_t inputs_first, int64_t threads) {
    struct product p = {x, weight, bias, y, rows, inputs, outputs, dtype};
    run_in_parallel(inputs_first ? sweep_work : dot_work, &p, threads);
}
