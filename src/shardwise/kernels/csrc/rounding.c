// Rounds rows of inputs to 16 bits, for the integer formats.
#include "integers.h"

#define LEAST_MAGNITUDE 0x08000000 // the bits of 2^-111, whose scale is still a normal number
#define NOT_FINITE 0x7f800000

INLINE eight_ints larger(eight_ints a, eight_ints b) { return b + ((a - b) & ~((a - b) >> 31)); }

// Magnitudes sort as their bits do, and that puts NaN above all.
INLINE int32_t largest_magnitude(const float *run) {
    eight_ints most = (eight_ints){0} + LEAST_MAGNITUDE;
    UNROLL for (int i = 0; i < RUN; i += 8) most = larger(most, *(const eight_ints *)(run + i) & INT32_MAX);
    UNROLL for (int by = 4; by; by /= 2) most = larger(most, (eight_ints)SWAPPED(most, by));
    return most[0];
}

// A run with a NaN or an infinity gets a scale that is NaN, and so does each of that row's results.
static void round_block(const float *x, int runs, struct rounded *to) {
    typedef uint16_t eight_shorts __attribute__((vector_size(16), aligned(1), may_alias));
    typedef uint32_t sixteen_words __attribute__((vector_size(64), aligned(1), may_alias));
    if (runs < RUNS) memset(to, 0, sizeof *to);
    uint16_t in_order[RUNS][RUN];
    for (int run = 0; run < runs; run++, x += RUN) {
        union { int32_t bits; float value; } largest = {largest_magnitude(x)};
        float scale = largest.bits < NOT_FINITE ? largest.value * (1.f / INT16_MAX) : __builtin_nanf("");
        to->scales[run] = to->scales[RUNS + 2 * run] = to->scales[RUNS + 2 * run + 1] = scale;
        UNROLL for (int i = 0; i < RUN; i += 8) { // adding 1.5 * 2^23 rounds, and leaves the integer in the low bits
            eight_floats shifted = *(const eight_floats *)(x + i) * (1 / scale) + 0x1.8p23f;
            *(eight_shorts *)(in_order[run] + i) = __builtin_convertvector((eight_words)shifted, eight_shorts);
        }
    }
    for (int run = 0; run < runs; run++) {
        sixteen_words pairs = *(const sixteen_words *)in_order[run];
        shorts even = (shorts) __builtin_convertvector(pairs, unsigned_shorts), ones = (shorts){0} + 1;
        shorts odd = (shorts) __builtin_convertvector(pairs >> 16, unsigned_shorts);
        to->runs[run].even = even, to->runs[run].odd = odd;
        eight_ints sums = run_products(even, ones) + run_products(odd, ones);
        UNROLL for (int by = 2; by; by /= 2) sums += (eight_ints)SWAPPED(sums, by);
        float scale = to->scales[run];
        to->sums[run] = (sums[0] + sums[4]) * scale;
        to->sums[RUNS + 2 * run] = sums[0] * scale, to->sums[RUNS + 2 * run + 1] = sums[4] * scale;
    }
}

// Each of a row's lanes has its scales, and only the first has its sums.
INLINE void put_in_lanes(int span, const struct rounded *from, int lane, struct panel *to) {
    const uint8_t *pairs = (const uint8_t *)from->runs;
    UNROLL for (int i = 0; i < BLOCK / 2; i += span)
        memcpy((char *)(to->pairs + i / span) + 4 * lane, pairs + 4 * i, 4 * span);
    for (int i = 0; i < 3 * RUNS; i++)
        for (int s = 0; s < span; s++) {
            ((stored_float *)(to->scales + i))[lane + s] = from->scales[i];
            ((stored_float *)(to->sums + i))[lane + s] = s ? 0 : from->sums[i];
        }
}

void round_rows(const float *x, int64_t stride, const int64_t *chosen, int64_t rows, int64_t inputs, void *prepared,
                int64_t part, int64_t parts) {
    int64_t blocks = CEILING(inputs, BLOCK), panels = CEILING(rows, LANES), count = blocks * panels;
    int span = lanes_of_a_row(rows), in_panels = rows >= PANEL_ROWS;
    for (int64_t index = count * part / parts; index < count * (part + 1) / parts; index++) {
        int64_t column = index / panels * BLOCK, first = index % panels * LANES;
        struct panel *all = prepared;
        if (in_panels && (rows - first) * span < LANES) memset(all + index, 0, sizeof *all);
        for (int64_t row = first; row < MIN(rows, first + LANES); row++) {
            struct rounded own, *to = in_panels ? &own : (struct rounded *)prepared + row * blocks + index;
            round_block(x + (chosen ? chosen[row] : row) * stride + column, MIN(inputs - column, BLOCK) / RUN, to);
            if (in_panels && span == 1) put_in_lanes(1, to, row - first, all + index);
            else if (in_panels) put_in_lanes(2, to, 2 * row, all + index);
        }
    }
}
