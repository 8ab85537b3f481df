// A matrix as a file stores it, read in place and widened to float32 a vector at a time.
#pragma once
#include "vector.h"

struct matrix {
    const char *data;
    // With FOUR_BITS, a number is table[its code] * scales[its index >> block_bits], as in bitsandbytes.
    const float *table, *scales;
    int64_t block_bits;
    int64_t stride; // elements from one row to the next; with FOUR_BITS, a multiple of RUN
    int64_t dtype;
};

INLINE const char *address(const struct matrix *m, enum dtype dtype, int64_t index) {
    return m->data + (dtype == FOUR_BITS ? index >> 1 : index * size_of(dtype));
}

// Each byte holds two codes, the first in its high half. Filling `codes` lane by lane is five times as slow.
INLINE floats look_up(const float *table, const char *from) {
    uint32_t packed = 0;
    memcpy(&packed, from, MIN(4, LANES / 2));
    words codes = packed + (words){0};
#if LANES == 16
    memcpy(&packed, from + 4, 4);
    codes = (words)_mm512_mask_set1_epi32((__m512i)codes, 0xff00, packed);
#endif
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

#define RUN 32 // codes that are looked up together; row and block lengths are multiples of it

// With AVX2, shuffling bytes is several times as fast as permuting floats, so the table is held byte by byte.
struct planes {
    uint8_t bytes[4][32] __attribute__((aligned(32)));
};

INLINE struct planes planes_of(const float *table) {
    struct planes planes;
    for (int i = 0; i < 4; i++) {
        UNROLL for (int code = 0; code < 16; code++) planes.bytes[i][code] = ((const uint8_t *)(table + code))[i];
        memcpy(planes.bytes[i] + 16, planes.bytes[i], 16);
    }
    return planes;
}

INLINE void look_up_run(const float *table, const struct planes *planes, const char *from, floats out[RUN / LANES]) {
#if LANES == 8
    // Unpacking works within halves of a vector, so each half takes every other four codes.
    __m256i order = _mm256_setr_epi8(0, 0, 1, 1, 4, 4, 5, 5, 8, 8, 9, 9, 12, 12, 13, 13, //
                                     2, 2, 3, 3, 6, 6, 7, 7, 10, 10, 11, 11, 14, 14, 15, 15);
    __m256i twice = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)from)), order);
    __m256i codes = _mm256_srli_epi16(twice, 12) | (twice & _mm256_set1_epi16(0x0f00)), b[4];
    UNROLL for (int i = 0; i < 4; i++) b[i] = _mm256_shuffle_epi8(*(const __m256i *)planes->bytes[i], codes);
    __m256i low[2] = {_mm256_unpacklo_epi8(b[0], b[1]), _mm256_unpackhi_epi8(b[0], b[1])};
    __m256i high[2] = {_mm256_unpacklo_epi8(b[2], b[3]), _mm256_unpackhi_epi8(b[2], b[3])};
    UNROLL for (int i = 0; i < 2; i++) {
        out[2 * i] = (floats)_mm256_unpacklo_epi16(low[i], high[i]);
        out[2 * i + 1] = (floats)_mm256_unpackhi_epi16(low[i], high[i]);
    }
#else
    UNROLL for (int i = 0; i < RUN / LANES; i++) out[i] = look_up(table, from + i * LANES / 2);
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
    int64_t k = 0;
    if (dtype == FOUR_BITS && index % RUN == 0) {
        const struct matrix own = *m; // a local copy, or the compiler must assume that stores to `to` change it
        const struct planes planes = planes_of(own.table);
        for (floats run[RUN / LANES]; k + RUN <= count; k += RUN) {
            look_up_run(own.table, &planes, address(&own, dtype, index + k), run);
            float scale = own.scales[(index + k) >> own.block_bits];
            UNROLL for (int i = 0; i < RUN / LANES; i++) *(floats *)(to + k + i * LANES) = run[i] * scale;
        }
    }
    for (; k < count; k += LANES) *(floats *)(to + k) = some_numbers(m, dtype, index + k, count - k);
}

// Gives `function` the dtype as a constant, so that each is compiled on its own.
#define FOR_DTYPE(dtype, function, ...)                                                                    \
    switch (dtype) {                                                                                       \
    case FLOAT32: function(FLOAT32, __VA_ARGS__); break;                                                   \
    case FLOAT16: function(FLOAT16, __VA_ARGS__); break;                                                   \
    case BFLOAT16: function(BFLOAT16, __VA_ARGS__); break;                                                 \
    default: function(FOUR_BITS, __VA_ARGS__);                                                             \
    }
