// The two functions that are compiled for each integer format: its product with one row, and its decoding for more.
#include "gguf_blocks.h"
#include "gguf_grids.h"
#include "integers.h"
#include "scales_apart.h"

#define AHEAD 4096 // bytes by which one row's prefetching leads its reading

typedef struct run (*decoder)(const uint8_t *block, int run, const struct place *at, struct factors *f);

// A line of the table. It is a constant wherever it is used, so each format is compiled on its own.
#define FORMAT_PARAMETERS enum dtype dtype, decoder decode, int numbers, int bytes, int group, int has_offsets
#define FORMAT_ARGUMENTS dtype, decode, numbers, bytes, group, has_offsets

// A prefetch past the end of a mapping is harmless.
INLINE void prefetch(const uint8_t *from, int bytes) {
    UNROLL for (int at = 0; at < bytes; at += 64) __builtin_prefetch(from + at);
}

INLINE void decode_rows(FORMAT_PARAMETERS, const struct matrix m, int64_t row, int64_t count, int64_t column, int runs,
                        struct decoded *restrict to) {
    for (int64_t end = row + count; row < end; row++, to++) {
        const uint8_t *block = (const uint8_t *)m.data + row * m.stride + column / numbers * bytes;
        struct place at = place_of(dtype, &m, row);
        at.column = column;
        prefetch(block + BLOCK / numbers * bytes + 64, BLOCK / numbers * bytes);
        if (numbers < BLOCK && runs < RUNS) to->factors = (struct factors){0};
        UNROLL for (int run = 0; run < RUNS; run++) {
            if (numbers < BLOCK && run == runs) break;
            struct run integers = decode(block + run * RUN / numbers * bytes, run, &at, &to->factors);
            to->runs[run].even = integers.even, to->runs[run].odd = integers.odd;
        }
    }
}

INLINE eight_floats eight_at(const float *from) { return *(const eight_floats *)from; }

// The scale for each lane of a run's products, from a long block's scales in memory.
INLINE eight_floats stored_scales(int group, const float *scales, int run) {
    if (group == RUN) return scales[run] - (eight_floats){0};
    eight_floats four = (eight_floats)twice(scales + run / 2 * 4);
    int low = run % 2 * 2, high = low + 5;
    return (eight_floats){four[low], four[low], four[low], four[low], four[high], four[high], four[high], four[high]};
}

// The same from scales that have just been computed one by one.
INLINE eight_floats own_scales(int group, const float *scales, int run) {
    if (group != RUN) return four_of_each(scales + 2 * run);
    eight_floats all = scales[run] - (eight_floats){0};
    IN_THIS_ORDER(all);
    return all;
}

// Sets a block's scales, times those of x, and adds what its offsets give to `sum`. Its integers are not computed.
INLINE void read_factors(FORMAT_PARAMETERS, const uint8_t *block, const struct place *at, const struct rounded *x,
                         struct factors *to, eight_floats *sum) {
    struct factors f;
    decode(block, 0, at, &f);
    UNROLL for (int i = 0; i < BLOCK / group; i += 8) {
        *(eight_floats *)(to->scales + i) = eight_at(f.scales + i) * eight_at(x->scales + first_for(group) + i);
        if (has_offsets) *sum += eight_at(f.offsets + i) * eight_at(x->sums + first_for(group) + i);
    }
}

// The dot product of a row, lane by lane. The codes are decoded in registers.
INLINE eight_floats dot_row(FORMAT_PARAMETERS, const uint8_t *block, struct place at, const struct rounded *x,
                            uint64_t inputs) {
    const int step = BLOCK / numbers * bytes;
    eight_floats sums[3] = {0};
    float offsets = 0;
    // A long block's factors take a while, so they are read a block ahead.
    struct factors both[2], *now = both, *next = both + 1;
    if (numbers == BLOCK) read_factors(FORMAT_ARGUMENTS, block, &at, x, now, sums + 2);
    for (; at.column < inputs; at.column += BLOCK, block += step, x++) {
        prefetch(block + AHEAD, step);
        if (numbers == BLOCK && at.column + BLOCK < inputs)
            read_factors(FORMAT_ARGUMENTS, block + step, &at, x + 1, next, sums + 2);
        UNROLL for (int run = 0; run < RUNS; run++) {
            if (numbers < BLOCK && at.column + run * RUN == inputs) break;
            struct factors own;
            struct run w = decode(block + run * RUN / numbers * bytes, run, &at, &own);
            eight_floats scales;
            if (numbers == BLOCK) scales = stored_scales(group, now->scales, run);
            else scales = own_scales(group, own.scales, run) * x->scales[run];
            if (numbers < BLOCK && has_offsets) offsets += own.offsets[run] * x->sums[run];
            eight_ints dots = run_products(w.even, x->runs[run].even) + run_products(w.odd, x->runs[run].odd);
            sums[run % 2] += as_floats(dots) * scales;
            IN_THIS_ORDER(sums[run % 2]);
        }
        struct factors *done = now;
        now = next, next = done;
    }
    return sums[0] + sums[1] + sums[2] + (eight_floats){offsets};
}

INLINE void one_row(FORMAT_PARAMETERS, const struct product p, int64_t first, int64_t end) {
    for (int at = 0; at < AHEAD; at += 64) __builtin_prefetch(p.weight.data + first * p.weight.stride + at);
    for (int64_t output = first; output < end; output++) {
        const uint8_t *row = (const uint8_t *)p.weight.data + output * p.weight.stride;
        struct place at = place_of(dtype, &p.weight, output);
        eight_floats sums = dot_row(FORMAT_ARGUMENTS, row, at, (const struct rounded *)p.x, p.inputs);
        UNROLL for (int by = 4; by; by /= 2) sums += (eight_floats)SWAPPED(sums, by);
        p.y[output] = sums[0] + (p.bias ? p.bias[output] : 0);
    }
}

#define FUNCTIONS(name, ...)                                                                                           \
    static void rows_of_##name(const struct matrix *m, int64_t row, int64_t count, int64_t column, int runs,           \
                               struct decoded *to) {                                                                   \
        decode_rows(FORMAT_##name, decode_##name, __VA_ARGS__, *m, row, count, column, runs, to);                      \
    }                                                                                                                  \
    static void one_row_of_##name(const struct product *p, int64_t first, int64_t end) {                               \
        one_row(FORMAT_##name, decode_##name, __VA_ARGS__, *p, first, end);                                            \
    }
INTEGER_FORMATS(FUNCTIONS)

#define ENTRY(name, numbers, bytes, group, has_offsets) \
    [FORMAT_##name] = {group, has_offsets, rows_of_##name, one_row_of_##name},
const struct integer_format integer_formats[] = {INTEGER_FORMATS(ENTRY)};
