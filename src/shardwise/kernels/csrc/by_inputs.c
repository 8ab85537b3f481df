// Products with 4-bit GPTQ and AWQ matrices, read as their files hold them: [inputs, outputs].
// A word of GPTQ's has 8 inputs of one output, and a word of AWQ's has 8 outputs of one input.
#include "vector.h"

enum layout { GPTQ, GPTQ_V2, AWQ }; // GPTQ stores each zero point less 1

#define STRIP (8 * LANES) // outputs that are computed together, in 8 vectors
#define MOST_ROWS 192 // that share one decoding of the weights; a multiple of 3
#define TABLE_ROW 256 // floats for each group in a thread's table
#define SHARED 64     // inputs that are decoded once for all rows
#define EACH(v) UNROLL for (int v = 0; v < 8; v++)

typedef uint32_t stored_word __attribute__((aligned(1), may_alias));
typedef int32_t stored_int __attribute__((aligned(1), may_alias));

struct job {
    const float *x;
    const stored_word *codes, *zeros; // the codes begin at input `first`
    const stored_float *scales;
    const stored_int *groups;
    float *tables, *y;
    int64_t rows, inputs, group_count, outputs, first, end, depth, layout;
};

// Which output of a strip is in this lane of vector v.
INLINE int output_at(int awq, int v, int lane) { return awq ? 8 * lane + v % 4 * 2 + v / 4 : v * LANES + lane; }

// Up to LANES words. It reads nothing past `count`, because a mapping may end there.
INLINE words some_words(const stored_word *from, int64_t count) {
    if (count >= LANES) return *(const words *)from;
    words padded = {0};
    if (count > 0) memcpy(&padded, from, 4 * count);
    return padded;
}

// A group's 8 vectors of scales for a strip, and then 8 of each scale times its zero point.
INLINE void fill_table(int awq, const struct job *j, int64_t group, int64_t strip, int64_t width, floats *table) {
    const stored_float *scales = j->scales + group * j->outputs + strip;
    const stored_word *zeros = j->zeros + group * CEILING(j->outputs, 8) + strip / 8;
    const uint32_t ones = j->layout == GPTQ ? 0x11111111 : 0;
    EACH(v) {
        floats scale = {0};
        words zero = {0};
        UNROLL for (int lane = 0; lane < LANES; lane++) {
            const int output = output_at(awq, v, lane);
            if (output >= width) continue;
            scale[lane] = scales[output];
            zero[lane] = (zeros[output / 8] + ones) >> 4 * (awq ? v : output % 8);
        }
        table[v] = scale;
        table[8 + v] = scale * __builtin_convertvector((ints)(zero & 15), floats);
    }
}

// One input's weights for a strip.
INLINE void decode(int awq, const struct job *j, const float *tables, int64_t input, int64_t strip, int64_t width,
                   floats *weights) {
    const floats *table = (const floats *)(tables + j->groups[input] * TABLE_ROW);
    const int64_t row = input - j->first;
    const stored_word *from = j->codes + (awq ? row * (j->outputs / 8) + strip / 8 : (row >> 3) * j->outputs + strip);
    // The rows are far apart, so the processor would not fetch a later strip's words by itself.
    __builtin_prefetch(awq ? from + 32 : from + STRIP + (row & 7) * LANES, 0, 2);
    EACH(v) {
        const words codes = awq ? some_words(from, width / 8) >> 4 * v
                                : some_words(from + v * LANES, width - v * LANES) >> (uint32_t)(4 * (row & 7));
        weights[v] = __builtin_convertvector((ints)(codes & 15), floats) * table[v] - table[8 + v];
    }
}

INLINE void add_to_y(int awq, const floats *totals, float *y, int64_t width) {
    EACH(v) for (int lane = 0; lane < LANES; lane++)
        if (output_at(awq, v, lane) < width) y[output_at(awq, v, lane)] += totals[v][lane];
}

// Adds `count` inputs' shares to the totals of up to 3 rows, 4 vectors at a time, which is what the registers hold.
INLINE void add_rows(int rows, const float *x, int64_t stride, int64_t count, floats (*weights)[8], floats (*totals)[8]) {
    for (int half = 0; half < 8; half += 4) {
        floats sums[3][4];
        UNROLL for (int k = 0; k < 4 * rows; k++) sums[k / 4][k % 4] = totals[k / 4][half + k % 4];
        for (int64_t i = 0; i < count; i++)
            UNROLL for (int v = 0; v < 4; v++)
                UNROLL for (int row = 0; row < rows; row++) sums[row][v] += weights[i][half + v] * x[row * stride + i];
        UNROLL for (int k = 0; k < 4 * rows; k++) totals[k / 4][half + k % 4] = sums[k / 4][k % 4];
    }
}

INLINE void add_strip(int awq, const struct job *j, const float *tables, int64_t first, int64_t end, int64_t strip,
                      int64_t width) {
    if (j->rows == 1) {
        floats sums[8] = {{0}}, own[8], total[8];
        for (int64_t input = first; input < end; input++) {
            decode(awq, j, tables, input, strip, width, own);
            EACH(v) sums[v] += own[v] * j->x[input];
        }
        EACH(v) total[v] = sums[v];
        add_to_y(awq, total, j->y + strip, width);
        return;
    }
    floats totals[MOST_ROWS][8] __attribute__((aligned(64))), weights[SHARED][8] __attribute__((aligned(64)));
    for (int64_t top = 0; top < j->rows; top += MOST_ROWS) {
        const int64_t rows = MIN(MOST_ROWS, j->rows - top);
        memset(totals, 0, rows * sizeof totals[0]);
        for (int64_t start = first; start < end; start += SHARED) {
            const int64_t count = MIN(SHARED, end - start);
            for (int64_t i = 0; i < count; i++) decode(awq, j, tables, start + i, strip, width, weights[i]);
            for (int64_t row = 0; row < rows; row += 3) {
                const float *x = j->x + (top + row) * j->inputs + start;
                if (rows - row >= 3) add_rows(3, x, j->inputs, count, weights, totals + row);
                else if (rows - row == 2) add_rows(2, x, j->inputs, count, weights, totals + row);
                else add_rows(1, x, j->inputs, count, weights, totals + row);
            }
        }
        for (int64_t row = 0; row < rows; row++) add_to_y(awq, totals[row], j->y + (top + row) * j->outputs + strip, width);
    }
}

// A thread has its own strips, and goes through them once for each `depth` inputs.
INLINE void add_part(int awq, const struct job j, int64_t part, int64_t parts) {
    const int64_t strips = CEILING(j.outputs, STRIP);
    float *tables = j.tables + part * j.group_count * TABLE_ROW;
    for (int64_t first = j.first, end; first < j.end; first = end) {
        end = MIN(first - first % j.depth + j.depth, j.end);
        int64_t low = j.groups[first], high = low;
        for (int64_t input = first; input < end; input++) {
            low = MIN(low, j.groups[input]);
            if (j.groups[input] > high) high = j.groups[input];
        }
        for (int64_t strip = strips * part / parts * STRIP; strip < strips * (part + 1) / parts * STRIP; strip += STRIP) {
            const int64_t width = MIN(STRIP, j.outputs - strip);
            for (int64_t group = low; group <= high; group++)
                fill_table(awq, &j, group, strip, width, (floats *)(tables + group * TABLE_ROW));
            if (width == STRIP) add_strip(awq, &j, tables, first, end, strip, STRIP);
            else add_strip(awq, &j, tables, first, end, strip, width);
        }
    }
}

static void work(const void *job, int64_t part, int64_t parts) {
    const struct job *j = job;
    if (j->layout == AWQ) add_part(1, *j, part, parts);
    else add_part(0, *j, part, parts);
}

// Adds the share of the inputs from `first` to `end` to y. `tables` has room for `group_count` rows for each thread.
void by_inputs(const float *x, const stored_word *codes, const stored_word *zeros, const stored_float *scales,
               const stored_int *groups, float *tables, float *y, int64_t rows, int64_t inputs, int64_t group_count,
               int64_t outputs, int64_t first, int64_t end, int64_t depth, int64_t layout, int64_t threads) {
    struct job j = {x, codes, zeros, scales, groups, tables, y, rows, inputs, group_count, outputs, first, end, depth, layout};
    if (rows > 8) j.depth = inputs; // adding to y then costs more than reading the codes out of order
    run_in_parallel(work, &j, threads);
}
