// y = x W^T + bias for an integer format and rows of x that `round_rows` has put in panels.
// A block of a band of W's rows is decoded once, into the nearest cache. Each pair of its integers is then broadcast to
// the lanes of one or two panels, and the sums of a tile of W's rows stay in registers.
#include "integers.h"
#include "product.h"

#define TILE (LANES == 16 ? 12 : 6)
#define MOST_PANELS (SLAB / LANES)

INLINE ints repeated(int span, const void *from) {
    typedef uint64_t longs __attribute__((vector_size(LANES * 4)));
    if (span == 1) return (ints)((words){0} + u32_at(from));
    return (ints)((longs){0} + u64_at(from));
}

// Adds the products of a block of a tile with the same block of `width` panels.
INLINE void add_tile(int width, int span, int group, int fused, const struct decoded *w, const struct panel *x, int runs,
                     floats *y) {
    for (int g = 0; g < runs * RUN / group; g++) {
        // A run has 8 pairs of even numbers and then 8 of odd ones. A group of 16 has half of each.
        int first = group == RUN ? g * 16 : g / 2 * 16 + g % 2 * 4;
        const char *from = (const char *)w + first * 4;
        const ints *pairs = x->pairs + first / span;
        ints sums[TILE][2];
        UNROLL for (int i = 0; i < group / 2; i += span) {
            int pair = i % (group / 4) + i / (group / 4) * 8;
            ints inputs[2];
            UNROLL for (int v = 0; v < width; v++) inputs[v] = pairs[v * sizeof *x / sizeof *pairs + pair / span];
            UNROLL for (int t = 0; t < TILE; t++) {
                ints weights = repeated(span, from + t * sizeof *w + pair * 4);
                UNROLL for (int v = 0; v < width; v++) {
                    sums[t][v] = i ? add_pair_products(fused, sums[t][v], weights, inputs[v])
                                   : pair_products(weights, inputs[v]);
                    IN_THIS_ORDER(sums[t][v]);
                }
            }
        }
        UNROLL for (int t = 0; t < TILE; t++) UNROLL for (int v = 0; v < width; v++) {
            floats scales = x[v].scales[first_for(group) + g] * w[t].factors.scales[g];
            y[v * BAND + t] += __builtin_convertvector(sums[t][v], floats) * scales;
        }
        __asm__ volatile("" ::: "memory"); // or the compiler would give y the registers that the sums need
    }
}

// A group's offset adds its multiple of the sum of that group's inputs.
INLINE void add_offsets(int width, int group, const struct decoded *w, const struct panel *x, floats *y) {
    floats sums[TILE][2];
    UNROLL for (int t = 0; t < TILE; t++) UNROLL for (int v = 0; v < width; v++) sums[t][v] = y[v * BAND + t];
    for (int g = 0; g < BLOCK / group; g++)
        UNROLL for (int t = 0; t < TILE; t++) UNROLL for (int v = 0; v < width; v++)
            sums[t][v] += x[v].sums[first_for(group) + g] * w[t].factors.offsets[g];
    UNROLL for (int t = 0; t < TILE; t++) UNROLL for (int v = 0; v < width; v++) y[v * BAND + t] = sums[t][v];
}

INLINE void add_shaped(int width, int span, const struct integer_format *format, const struct decoded *w,
                       const struct panel *x, int runs, floats *y) {
    if (has_fused_pair_products()) {
        if (format->group == RUN) add_tile(width, span, RUN, 1, w, x, runs, y);
        else add_tile(width, span, RUN / 2, 1, w, x, runs, y);
    } else if (format->group == RUN) add_tile(width, span, RUN, 0, w, x, runs, y);
    else add_tile(width, span, RUN / 2, 0, w, x, runs, y);
    if (format->has_offsets) add_offsets(width, format->group, w, x, y);
}

// Not inlined, so that the sums have the registers to themselves.
static __attribute__((noinline)) void meet(int width, int span, const struct integer_format *format,
                                           const struct decoded *w, const struct panel *x, int runs, floats *y) {
    if (width == 2) add_shaped(2, 1, format, w, x, runs, y);
    else if (span == 1) add_shaped(1, 1, format, w, x, runs, y);
    else add_shaped(1, 2, format, w, x, runs, y);
}

static void store(const struct product *p, const floats *y, int64_t first_row, int64_t output, int64_t count) {
    int span = lanes_of_a_row(p->rows);
    for (int64_t row = first_row; row < MIN(p->rows, first_row + SLAB); row++) {
        const stored_float *own = (const stored_float *)(y + (row - first_row) / LANES * BAND) + row % LANES * span;
        float *to = p->y + row * p->outputs + output;
        for (int64_t i = 0; i < count; i++) to[i] = own[i * LANES] + (p->bias ? p->bias[output + i] : 0);
        for (int64_t i = 0; span == 2 && i < count; i++) to[i] += own[i * LANES + 1];
    }
}

// Computes `count` outputs, up to a band, for a slab of rows.
static void pass_by(const struct product *p, int64_t first_row, int64_t output, int64_t count) {
    const struct integer_format *format = integer_formats + p->weight.dtype;
    int64_t all = CEILING(p->rows, LANES), panels = MIN(all - first_row / LANES, MOST_PANELS);
    const struct panel *x = (const struct panel *)p->x + first_row / LANES;
    struct decoded w[BAND] __attribute__((aligned(64)));
    floats y[MOST_PANELS * BAND] __attribute__((aligned(64)));
    memset(y, 0, panels * BAND * sizeof *y);
    memset(w + count, 0, (CEILING(count, TILE) * TILE - count) * sizeof *w);
    for (int64_t column = 0; column < p->inputs; column += BLOCK, x += all) {
        int runs = MIN(p->inputs - column, BLOCK) / RUN;
        for (int64_t v = 0; v < panels; v += 2)
            for (int64_t t = 0; t < count; t += TILE) {
                if (v == 0) format->decode(&p->weight, output + t, MIN(TILE, count - t), column, runs, w + t);
                meet(MIN(2, panels - v), lanes_of_a_row(p->rows), format, w + t, x + v, runs, y + v * BAND + t);
            }
    }
    store(p, y, first_row, output, count);
}

void panel_rows(const struct product *p, int64_t first, int64_t end) {
    for (int64_t row = 0; row < p->rows; row += SLAB)
        for (int64_t output = first; output < end; output += BAND) pass_by(p, row, output, MIN(BAND, end - output));
}
