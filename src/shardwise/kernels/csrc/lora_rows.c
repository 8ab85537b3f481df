// Adds each row's own adapter's update to a linear layer's output: y += (x down^T * scales) up.
// The adapters' ranks lie one after another, and a row costs only those of its own adapter.
#include "vector.h"

#define ROWS 4   // of one adapter, which share each load of its matrices
#define RANKS 32 // that are computed before they are added to the output

struct lora {
    const float *x;         // [rows, inputs]
    const int64_t *numbers; // an adapter's number for each run of `repeats` rows
    const char *down, *up;  // [ranks, inputs] and [ranks, outputs]
    const int64_t *owners;  // [ranks]: the number of each rank's adapter
    const float *scales;    // [ranks]
    float *y;               // [rows, outputs]
    int64_t rows, repeats, inputs, outputs, ranks, dtype;
};

// The products of the rows with two ranks, which may be the same one.
INLINE void project_down(const int count, const enum dtype dtype, const struct lora *l, const int64_t *rows,
                         const int64_t ranks[2], float *low[2]) {
    floats sums[ROWS][2] = {0};
    const int64_t size = size_of(dtype), whole = l->inputs / LANES * LANES, rest = l->inputs - whole;
    const char *down[2] = {l->down + ranks[0] * l->inputs * size, l->down + ranks[1] * l->inputs * size};
    for (int64_t i = 0; i < whole; i += LANES) {
        floats one = load(down[0] + i * size, dtype), other = load(down[1] + i * size, dtype);
        UNROLL for (int row = 0; row < count; row++) {
            floats x = load(l->x + rows[row] * l->inputs + i, FLOAT32);
            sums[row][0] += x * one;
            sums[row][1] += x * other;
        }
    }
    UNROLL for (int row = 0; row < count; row++) UNROLL for (int k = 0; k < 2; k++) {
        if (rest)
            sums[row][k] += load_part(l->x + rows[row] * l->inputs + whole, FLOAT32, rest) *
                            load_part(down[k] + whole * size, dtype, rest);
        low[k][row] = sum_lanes(sums[row][k]) * l->scales[ranks[k]];
    }
}

INLINE void add_up(const int count, const enum dtype dtype, const struct lora *l, const int64_t *rows, int64_t first,
                   int64_t ranks, float low[][ROWS]) {
    const int64_t size = size_of(dtype), stride = l->outputs * size;
    const char *up = l->up + first * stride;
    int64_t i = 0;
    for (; i + 2 * LANES <= l->outputs; i += 2 * LANES) {
        floats sums[ROWS][2] = {0};
        for (int64_t k = 0; k < ranks; k++) {
            const char *at = up + k * stride + i * size;
            __builtin_prefetch(at + 256); // the hardware does not follow this many streams
            floats one = load(at, dtype), other = load(at + LANES * size, dtype);
            UNROLL for (int row = 0; row < count; row++) {
                sums[row][0] += low[k][row] * one;
                sums[row][1] += low[k][row] * other;
            }
        }
        UNROLL for (int row = 0; row < count; row++) UNROLL for (int half = 0; half < 2; half++)
            *(floats *)(l->y + rows[row] * l->outputs + i + half * LANES) += sums[row][half];
    }
    for (; i < l->outputs; i += LANES) {
        const int64_t rest = MIN(LANES, l->outputs - i);
        for (int row = 0; row < count; row++) {
            floats sum = {0};
            for (int64_t k = 0; k < ranks; k++) sum += low[k][row] * load_part(up + k * stride + i * size, dtype, rest);
            for (int64_t lane = 0; lane < rest; lane++) l->y[rows[row] * l->outputs + i + lane] += sum[lane];
        }
    }
}

// Updates these rows with the ranks from `first` up to `end`.
INLINE void update(const int count, const enum dtype dtype, const struct lora *l, const int64_t *rows, int64_t first,
                   int64_t end) {
    for (; first < end; first += RANKS) {
        const int64_t ranks = MIN(RANKS, end - first);
        float low[RANKS][ROWS];
        for (int64_t k = 0; k < ranks; k += 2) {
            const int64_t next = MIN(k + 1, ranks - 1);
            project_down(count, dtype, l, rows, (int64_t[]){first + k, first + next}, (float *[]){low[k], low[next]});
        }
        add_up(count, dtype, l, rows, first, ranks, low);
    }
}

// The number of rows and the dtype become constants, so that the sums stay in registers.
#define FOR_COUNT(dtype)                                                                                   \
    switch (count) {                                                                                       \
    case 1: update(1, dtype, l, rows, first, end); break;                                                  \
    case 2: update(2, dtype, l, rows, first, end); break;                                                  \
    case 3: update(3, dtype, l, rows, first, end); break;                                                  \
    default: update(4, dtype, l, rows, first, end);                                                        \
    }

static void update_tile(const struct lora *l, const int64_t *rows, int count, int64_t first, int64_t end) {
    if (l->dtype == FLOAT32) FOR_COUNT(FLOAT32)
    else if (l->dtype == FLOAT16) FOR_COUNT(FLOAT16)
    else FOR_COUNT(BFLOAT16)
}

// Every thread finds the same tiles of rows, and they take them in turn.
static void lora_work(const void *job, int64_t part, int64_t parts) {
    const struct lora l = *(const struct lora *)job;
    for (int64_t first = 0, end, tiles = 0; first < l.ranks; first = end) {
        for (end = first + 1; end < l.ranks && l.owners[end] == l.owners[first];) end++;
        int64_t rows[ROWS];
        int count = 0;
        for (int64_t row = 0; row < l.rows; row++) {
            if (l.numbers[row / l.repeats] == l.owners[first]) rows[count++] = row;
            if (count == ROWS || (count && row == l.rows - 1)) {
                if (tiles++ % parts == part) update_tile(&l, rows, count, first, end);
                count = 0;
            }
        }
    }
}

void lora_rows(const float *x, const int64_t *numbers, const char *down, const char *up, const int64_t *owners,
               const float *scales, float *y, int64_t rows, int64_t repeats, int64_t inputs, int64_t outputs,
               int64_t ranks, int64_t dtype, int64_t threads) {
    struct lora l = {x, numbers, down, up, owners, scales, y, rows, repeats, inputs, outputs, ranks, dtype};
    if (rows == 1) lora_work(&l, 0, 1);
    else run_in_parallel(lora_work, &l, threads);
}
