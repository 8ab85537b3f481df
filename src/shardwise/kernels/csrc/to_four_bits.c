// Quantises whole blocks to 4-bit codes, by the same roundings as `_in_torch` in kernels/quantise.py.
#include "matrix.h"

typedef uint64_t pairs __attribute__((vector_size(LANES * 4)));
typedef uint8_t packed_pairs __attribute__((vector_size(LANES / 2), aligned(1), may_alias));

struct quantising {
    const char *from;
    const float *bounds; // the 15 midpoints between the table's values, ascending
    const uint8_t *order; // the code of each of the 16 intervals
    uint8_t *codes;
    float *scales;
    int64_t blocks, block, dtype;
};

// Magnitudes sort as their bits do, and that puts NaN above all.
INLINE float largest_magnitude(enum dtype dtype, const char *from, int64_t count) {
    ints most = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        ints bits = (ints)load(from + i * size_of(dtype), dtype) & INT32_MAX;
        most = (ints)choose(bits > most, (floats)bits, (floats)most);
    }
    union { int32_t bits; float value; } largest = {0};
    UNROLL for (int i = 0; i < LANES; i++) largest.bits = most[i] > largest.bits ? most[i] : largest.bits;
    return largest.value;
}

INLINE void quantise_blocks(enum dtype dtype, const struct quantising q, int64_t first, int64_t end) {
    // Each bound that a number does not exceed turns the code above that bound into the one below it.
    floats bounds[15];
    ints changes[15];
    for (int i = 0; i < 15; i++) {
        bounds[i] = broadcast(q.bounds[i]);
        changes[i] = (ints){0} + (q.order[i] ^ q.order[i + 1]);
    }
    const ints highest = (ints){0} + q.order[15];
    for (int64_t block = first; block < end; block++) {
        const char *from = q.from + block * q.block * size_of(dtype);
        float scale = q.scales[block] = largest_magnitude(dtype, from, q.block);
        float reciprocal = 1 / (scale < 1e-38f ? 1e-38f : scale);
        for (int64_t i = 0; i < q.block; i += LANES) {
            floats scaled = load(from + i * size_of(dtype), dtype) * reciprocal;
            ints code = highest;
            UNROLL for (int b = 0; b < 15; b++) code ^= (scaled <= bounds[b]) & changes[b];
            pairs both = (pairs)code << 4 | (pairs)code >> 32;
            *(packed_pairs *)(q.codes + (block * q.block + i) / 2) = __builtin_convertvector(both, packed_pairs);
        }
    }
}

static void quantising_work(const void *job, int64_t part, int64_t parts) {
    const struct quantising *q = job;
    FOR_PLAIN(q->dtype, quantise_blocks, *q, q->blocks * part / parts, q->blocks * (part + 1) / parts)
}

void to_four_bits(const char *from, const float *bounds, const uint8_t *order, uint8_t *codes, float *scales,
                  int64_t blocks, int64_t block, int64_t dtype, int64_t threads) {
    struct quantising q = {from, bounds, order, codes, scales, blocks, block, dtype};
    run_in_parallel(quantising_work, &q, threads);
}
