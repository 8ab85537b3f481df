// A matrix as a file stores it, read in place and widened to float32 a vector at a time.
#pragma once
#include "vector.h"

struct matrix {
    const char *data;
    // With FOUR_BITS, a number is table[its code] * scales[its index >> block_bits], as in bitsandbytes.
    const float *table, *scales;
    int64_t block_bits;
    int64_t stride; // numbers from one row to the next; with FOUR_BITS, whole vectors
    int64_t dtype;
};

INLINE const char *address(const struct matrix *m, enum dtype dtype, int64_t index) {
    return m->data + (dtype == FOUR_BITS ? index >> 1 : index * size_of(dtype));
}

// Each byte holds two codes, the first in its high half.
INLINE floats look_up(const float *table, const char *from) {
    words codes;
    for (int first = 0; first < LANES; first += 8) {
        uint32_t packed = 0;
        memcpy(&packed, from + first / 2, MIN(4, LANES / 2));
        UNROLL for (int lane = first; lane < MIN(first + 8, LANES); lane++) codes[lane] = packed;
    }
    words shifts;
    UNROLL for (int lane = 0; lane < LANES; lane++) shifts[lane] = (lane % 8 ^ 1) * 4;
    codes >>= shifts;
#if LANES == 16
    return (floats)_mm512_permutexvar_ps((__m512i)codes, _mm512_loadu_ps(table));
#elif LANES == 8
    __m256 low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)codes);
    __m256 high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), (__m256i)codes);
    return (floats)_mm256_blendv_ps(low, high, (__m256)(codes << 28));
#else
    return (floats){table[codes[0] & 15], table[codes[1] & 15], table[codes[2] & 15], table[codes[3] & 15]};
#endif
}

// LANES numbers from this index on.
INLINE floats numbers(const struct matrix *m, enum dtype dtype, int64_t index) {
    if (dtype != FOUR_BITS) return load(address(m, dtype, index), dtype);
    return look_up(m->table, address(m, dtype, index)) * m->scales[index >> m->block_bits];
}

// The same, with zeros after the first `count`.
INLINE floats some_numbers(const struct matrix *m, enum dtype dtype, int64_t index, int64_t count) {
    if (count >= LANES || dtype == FOUR_BITS) return numbers(m, dtype, index);
    return load_part(address(m, dtype, index), dtype, count);
}

// It writes whole vectors, so `to` needs room for them.
INLINE void widen_run(enum dtype dtype, const struct matrix *m, int64_t index, int64_t count, float *to) {
    for (int64_t k = 0; k < count; k += LANES) *(floats *)(to + k) = some_numbers(m, dtype, index + k, count - k);
}

// Gives `function` the dtype as a constant, so that each is compiled on its own.
#define FOR_DTYPE(dtype, function, ...)                                                                    \
    switch (dtype) {                                                                                       \
    case FLOAT32: function(FLOAT32, __VA_ARGS__); break;                                                   \
    case FLOAT16: function(FLOAT16, __VA_ARGS__); break;                                                   \
    case BFLOAT16: function(BFLOAT16, __VA_ARGS__); break;                                                 \
    default: function(FOUR_BITS, __VA_ARGS__);                                                             \
    }
