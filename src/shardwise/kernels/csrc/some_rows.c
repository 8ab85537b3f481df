// y = x W^T + bias for up to 64 rows of x, where arithmetic takes as long as fetching W.
// x is packed so that each of its rows has its own SIMD lane, which avoids horizontal sums, and it stays in cache.
// W is read once, a tile at a time, and each of its elements is broadcast to all lanes.
#include "matrix.h"

#define TILE 6
#define PANEL (2 * LANES) // rows of x that are multiplied by a tile at once, in twelve vector accumulators
#define PACKED 65536      // floats
#define DEEPEST 4096      // inputs taken at once
#define LINE 16           // floats in a cache line

typedef float results[SOME_ROWS / PANEL][LINE][TILE][PANEL];

// TILE rows of W. They lie `gap` apart: separate sequential streams, which memory serves faster than one.
struct tile {
    const float *rows[TILE];
    int64_t depth;
    const char *next; // the next tile, which is prefetched meanwhile
    int64_t gap_bytes, line_bytes;
};

// Rows that would fill only half a panel take two lanes each, for two consecutive inputs.
INLINE int lanes_of_a_row(const struct product *p) { return p->rows <= LANES && p->inputs % 2 == 0 ? 2 : 1; }

// packed is [panels, depth / span, PANEL]. Each cache line of x is copied whole before the next row's, because
// the rows may all map to one cache set and evict each other.
INLINE void pack(int span, const struct product *p, int64_t first, int64_t depth, float *packed) {
    if (p->rows * span % PANEL) memset(packed + p->rows / PANEL * PANEL * depth, 0, PANEL * depth * sizeof(float));
    for (int64_t k = 0; k < depth; k += LINE)
        for (int64_t row = 0; row < p->rows; row++) {
            const float *from = p->x + row * p->inputs + first + k;
            float *to = packed + (row / PANEL * depth + k / span) * PANEL + row % PANEL * span;
            if (k + LINE <= depth) UNROLL for (int c = 0; c < LINE; c++) to[c / span * PANEL + c % span] = from[c];
            else for (int c = 0; c < depth - k; c++) to[c / span * PANEL + c % span] = from[c];
        }
}

INLINE floats repeated(int span, const float *from) {
    typedef int64_t pairs __attribute__((vector_size(LANES * 4)));
    int64_t pair = 0;
    if (span == 2) memcpy(&pair, from, sizeof pair);
    return span == 2 ? (floats)(pair + (pairs){0}) : broadcast(*from);
}

INLINE void step(int span, floats sums[TILE][2], const float *panel, const float *rows[TILE], int64_t k) {
    UNROLL for (int j = 0; j < TILE; j++) UNROLL for (int c = 0; c < 2; c++)
        sums[j][c] += load(panel + k * (PANEL / span) + c * LANES, FLOAT32) * repeated(span, rows[j] + k);
}

INLINE void sum_tile(int span, const float *panel, struct tile t, float result[TILE][PANEL]) {
    floats sums[TILE][2];
    UNROLL for (int j = 0; j < TILE; j++) sums[j][0] = sums[j][1] = (floats){0};
    int64_t k = 0;
    for (; k + LINE <= t.depth; k += LINE, t.next += t.line_bytes)
        UNROLL for (int s = 0; s < LINE; s += span) {
            if (s % 2 == 0 && s / 2 < TILE) __builtin_prefetch(t.next + s / 2 * t.gap_bytes, 0, 2);
            step(span, sums, panel, t.rows, k + s);
        }
    for (; k < t.depth; k += span) step(span, sums, panel, t.rows, k);
    UNROLL for (int j = 0; j < TILE; j++) UNROLL for (int c = 0; c < 2; c++)
        *(floats *)(result[j] + c * LANES) = sums[j][c];
    for (int j = 0; span == 2 && j < TILE; j++)
        UNROLL for (int row = 0; row < LANES; row++) result[j][row] = result[j][2 * row] + result[j][2 * row + 1];
}

// Not inlined, so that the accumulators have the registers to themselves.
static __attribute__((noinline)) void meet(int span, const float *panel, struct tile t, float result[TILE][PANEL]) {
    if (span == 2) sum_tile(2, panel, t, result);
    else sum_tile(1, panel, t, result);
}

// Adds `count` consecutive outputs, from row j of as many tiles, to the bias or to the earlier inputs' sums.
static void store(const struct product *p, results waiting, int j, int64_t output, int64_t count, int adding) {
    static const float zeros[LINE];
    for (int64_t row = 0; row < p->rows; row++) {
        float *y = p->y + row * p->outputs + output;
        const float *start = adding ? y : p->bias ? p->bias + output : zeros;
        for (int64_t c = 0; c < count; c++) y[c] = start[c] + waiting[row / PANEL][c][j][row % PANEL];
    }
}

static void pass_by(const struct product *p, const float *packed, int64_t input, int64_t depth, int64_t first,
                    int64_t end) {
    const struct matrix *m = &p->weight;
    float widened[TILE][DEEPEST + LINE] __attribute__((aligned(64)));
    results waiting __attribute__((aligned(64))); // buffered until they fill a cache line of y
    int64_t gap = CEILING(end - first, TILE);
    int in_place = m->dtype == FLOAT32 && (uintptr_t)m->data % sizeof(float) == 0;
    struct tile t = {.depth = depth};
    t.gap_bytes = gap * row_bytes(m);
    t.line_bytes = bytes_of(m->dtype, LINE);
    for (int64_t n = 0; n < gap; n++) {
        for (int j = 0; j < TILE; j++) {
            int64_t output = MIN(first + n + j * gap, end - 1); // a short tile repeats the last row
            if (!in_place) widen_row(m, output, input, depth, widened[j]);
            t.rows[j] = in_place ? (const float *)m->data + output * m->stride + input : widened[j];
        }
        int64_t ahead = in_place && depth == m->stride ? bytes_of(FLOAT32, 16 * LINE) : row_bytes(m);
        t.next = m->data + (first + n) * row_bytes(m) + bytes_of(m->dtype, input) + ahead;
        for (int64_t row = 0; row < p->rows; row += PANEL)
            meet(lanes_of_a_row(p), packed + row * depth, t, waiting[row / PANEL][n % LINE]);
        for (int j = 0; j < TILE && (n % LINE == LINE - 1 || n == gap - 1); j++) {
            int64_t output = first + j * gap + n - n % LINE;
            store(p, waiting, j, output, MIN(n % LINE + 1, end - output), input > 0);
        }
    }
}

void some_rows(const struct product *product, int64_t first, int64_t end) {
    const struct product p = *product;
    float packed[PACKED] __attribute__((aligned(64)));
    int64_t deepest = MIN(PACKED / (CEILING(p.rows, PANEL) * PANEL) / RUN * RUN, DEEPEST);
    int64_t depth = CEILING(p.inputs, CEILING(p.inputs, deepest) * RUN) * RUN;
    for (int64_t input = 0; input < p.inputs; input += depth) {
        if (lanes_of_a_row(&p) == 2) pack(2, &p, input, MIN(depth, p.inputs - input), packed);
        else pack(1, &p, input, MIN(depth, p.inputs - input), packed);
        pass_by(&p, packed, input, MIN(depth, p.inputs - input), first, end);
    }
}
