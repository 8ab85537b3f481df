// The packed formats whose numbers are not small integers: bitsandbytes' four bits, and FP8. They decode to floats.
#pragma once
#include "matrix.h"

#define VECTORS (RUN / LANES)
#define EACH_VECTOR(v) UNROLL for (int v = 0; v < VECTORS; v++)

// Any 16 floats. With AVX2, shuffling bytes is several times as fast as permuting floats,
// so the table holds them byte by byte as well.
struct table {
    float values[16];
    uint8_t bytes[4][32] __attribute__((aligned(32)));
};

INLINE struct table table_of(const float *values) {
    struct table table;
    memcpy(table.values, values, sizeof table.values);
#if LANES == 8
    __m128i by_byte = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    __m128 four[4];
    UNROLL for (int i = 0; i < 4; i++)
        four[i] = (__m128)_mm_shuffle_epi8((__m128i)_mm_loadu_ps(values + 4 * i), by_byte);
    _MM_TRANSPOSE4_PS(four[0], four[1], four[2], four[3]);
    UNROLL for (int i = 0; i < 4; i++) *(floats *)table.bytes[i] = (floats)_mm256_set_m128(four[i], four[i]);
#endif
    return table;
}

// The table's entries for 16 bytes that each hold two consecutive codes, the first in its high half.
INLINE void look_up_pairs(const struct table *table, const uint8_t *from, floats out[VECTORS]) {
#if LANES == 16
    typedef int32_t eight_codes __attribute__((aligned(1), may_alias));
    const eight_codes *eights = (const eight_codes *)from;
    ints shifts = ((ints){0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7} ^ 1) * 4;
    EACH_VECTOR(v) {
        __m512i spread = _mm512_mask_set1_epi32(_mm512_set1_epi32(eights[2 * v]), 0xff00, eights[2 * v + 1]);
        out[v] = (floats)_mm512_permutexvar_ps((__m512i)((ints)spread >> shifts), (__m512)load(table->values, FLOAT32));
    }
#elif LANES == 8
    // Unpacking works within halves of a vector, so each half takes every other four codes.
    __m256i order = _mm256_setr_epi8(0, 0, 1, 1, 4, 4, 5, 5, 8, 8, 9, 9, 12, 12, 13, 13, //
                                     2, 2, 3, 3, 6, 6, 7, 7, 10, 10, 11, 11, 14, 14, 15, 15);
    __m256i twice = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)from)), order);
    // Of each byte's two copies, one keeps its high half and the other its low half.
    __m256i run = _mm256_srli_epi16(twice, 12) | (twice & _mm256_set1_epi16(0x0f00));
    __m256i b[4];
    UNROLL for (int i = 0; i < 4; i++) b[i] = _mm256_shuffle_epi8(*(const __m256i *)table->bytes[i], run);
    __m256i low[2] = {_mm256_unpacklo_epi8(b[0], b[1]), _mm256_unpackhi_epi8(b[0], b[1])};
    __m256i high[2] = {_mm256_unpacklo_epi8(b[2], b[3]), _mm256_unpackhi_epi8(b[2], b[3])};
    UNROLL for (int i = 0; i < 2; i++) {
        out[2 * i] = (floats)_mm256_unpacklo_epi16(low[i], high[i]);
        out[2 * i + 1] = (floats)_mm256_unpackhi_epi16(low[i], high[i]);
    }
#else
    const float *t = table->values;
    EACH_VECTOR(v) {
        uint8_t a = from[2 * v], b = from[2 * v + 1];
        out[v] = (floats){t[a >> 4], t[a & 15], t[b >> 4], t[b & 15]};
    }
#endif
}

// E4M3's fields, lined up with float16's, are a 256th of its value, for subnormals too.
INLINE void fp8(const uint8_t *from, floats out[VECTORS]) {
    typedef uint16_t shorts __attribute__((vector_size(LANES * 4)));
    shorts lined_up[VECTORS / 2];
    UNROLL for (int i = 0; i < VECTORS / 2; i++) {
#if LANES == 16
        shorts wide = (shorts)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)from));
#elif LANES == 8
        shorts wide = (shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(from + 16 * i)));
#else
        typedef int8_t eight __attribute__((vector_size(8), aligned(1), may_alias));
        shorts wide = __builtin_convertvector(*(const eight *)(from + 8 * i), shorts);
#endif
        // The exponent's top bit is a copy of the sign. This clears it, except for NaN, whose ones carry into it.
        wide <<= 7;
        lined_up[i] = wide ^ ((wide + 0x80) & 0x4000);
    }
    THROUGH_MEMORY(lined_up);
    EACH_VECTOR(v) out[v] = load((const uint16_t *)lined_up + v * LANES, FLOAT16);
}

// What all of a format's decoded numbers must still be multiplied by.
INLINE float unit_of(enum dtype dtype) { return dtype == FP8 ? 256 : 1; }

INLINE struct table table_for(enum dtype dtype, const struct matrix *m) {
    return dtype == FOUR_BITS ? table_of(m->table) : (struct table){0};
}

struct cursor {
    const uint8_t *codes;
    const stored_float *scales;
    int64_t first; // the index of the row's first number, where blocks run on from row to row
};

INLINE struct cursor cursor_at(enum dtype dtype, const struct matrix *m, int64_t row) {
    const uint8_t *codes = (const uint8_t *)m->data + row * m->stride;
    if (dtype == FOUR_BITS) return (struct cursor){codes, (const stored_float *)m->scales, row * m->stride * 2};
    const char *scales = m->scales + (uint32_t)row / (uint32_t)m->block_rows * m->scales_stride;
    return (struct cursor){codes, (const stored_float *)scales, 0};
}

// Gives the values of the run at a column of the cursor's row, and returns the scale that they still need.
INLINE float decode(enum dtype dtype, const struct matrix *m, const struct table *table, const struct cursor *c,
                    uint64_t column, floats out[VECTORS]) {
    const uint8_t *from = c->codes + bytes_of(dtype, column);
    __builtin_prefetch(from + LOOKAHEAD, 0, 2); // which is harmless past the end of a mapping
    if (dtype == FOUR_BITS) look_up_pairs(table, from, out);
    else fp8(from, out);
    return c->scales[(c->first + column) >> m->block_bits];
}
