// From a run of 32 codes to floats: what the packed formats have in common.
#pragma once
#include "matrix.h"

#define VECTORS (RUN / LANES)
#define EACH_VECTOR(v) UNROLL for (int v = 0; v < VECTORS; v++)
#define IN_EACH_BYTE(byte) ((uint64_t)(byte) * UINT64_C(0x0101010101010101))

// A run's codes, one in each byte. Processors cannot shift bytes, so they are shifted eight together and masked.
typedef uint64_t codes __attribute__((vector_size(RUN), aligned(1), may_alias));
typedef int8_t signed_codes __attribute__((vector_size(RUN), aligned(1), may_alias));

// Scales by their bits; those of E8M0 are halved.
// Looking one up takes none of the vector units, which are the bottleneck.
extern __attribute__((visibility("hidden"))) float float16_values[1 << 16], e8m0_values[1 << 8];

INLINE float float16_at(const uint8_t *from) { return float16_values[from[0] | from[1] << 8]; }

// Makes the compiler store a value. Widening or broadcasting from memory saves a shuffle for each vector.
#define THROUGH_MEMORY(value) __asm__("" : "+m"(value))

// LANES bytes, each with its sign in a lane of its own.
INLINE ints load_bytes(const void *from) {
#if LANES == 16
    return (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
#elif LANES == 8
    return (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
#else
    typedef int8_t four __attribute__((vector_size(4), aligned(1), may_alias));
    return __builtin_convertvector(*(const four *)from, ints);
#endif
}

INLINE floats to_floats(ints integers) { return __builtin_convertvector(integers, floats); }

INLINE void bytes_to_floats(const void *from, floats out[VECTORS]) {
    EACH_VECTOR(v) out[v] = to_floats(load_bytes((const int8_t *)from + v * LANES));
}

INLINE void codes_less(int8_t offset, codes run, floats out[VECTORS]) {
    signed_codes stored = (signed_codes)run - offset;
    THROUGH_MEMORY(stored);
    bytes_to_floats(&stored, out);
}

// `count` bits of each byte, moved from bit `at` to bit `to`.
INLINE codes field(const uint8_t *from, int at, int count, int to) {
    codes all = *(const codes *)from;
    return (at > to ? all >> (at - to) : all << (to - at)) & IN_EACH_BYTE(((1 << count) - 1) << to);
}

// The low halves of 16 bytes, then their high halves. The upper four bits of each result are left over.
INLINE codes unmasked_nibbles(const uint8_t *from) {
#if LANES >= 8
    return (codes)_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)from)) >> (codes){0, 0, 4, 4};
#else
    uint64_t two[2];
    memcpy(two, from, sizeof two);
    return (codes){two[0], two[1], two[0] >> 4, two[1] >> 4};
#endif
}

INLINE codes split_nibbles(const uint8_t *from) { return unmasked_nibbles(from) & IN_EACH_BYTE(15); }

#if LANES == 16
#define COUNTING ((floats){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})

// The table's entry for the lowest four bits of each lane.
INLINE floats pick(floats table, ints lanes) { return (floats)_mm512_permutexvar_ps((__m512i)lanes, (__m512)table); }

INLINE void pick_split_nibbles(floats table, const uint8_t *from, floats out[VECTORS]) {
    ints both = load_bytes(from);
    out[0] = pick(table, both), out[1] = pick(table, both >> 4);
}
#endif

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
    UNROLL for (int i = 0; i < 4; i++) *(codes *)table.bytes[i] = (codes)_mm256_set_m128(four[i], four[i]);
#endif
    return table;
}

// The table's entries for 16 bytes that each hold two consecutive codes.
INLINE void look_up_pairs(const struct table *table, const uint8_t *from, int high_first, floats out[VECTORS]) {
#if LANES == 16
    typedef int32_t eight_codes __attribute__((aligned(1), may_alias));
    const eight_codes *eights = (const eight_codes *)from;
    ints shifts = ((ints){0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7} ^ high_first) * 4;
    EACH_VECTOR(v) {
        __m512i spread = _mm512_mask_set1_epi32(_mm512_set1_epi32(eights[2 * v]), 0xff00, eights[2 * v + 1]);
        out[v] = pick(load(table->values, FLOAT32), (ints)spread >> shifts);
    }
#elif LANES == 8
    // Unpacking works within halves of a vector, so each half takes every other four codes.
    __m256i order = _mm256_setr_epi8(0, 0, 1, 1, 4, 4, 5, 5, 8, 8, 9, 9, 12, 12, 13, 13, //
                                     2, 2, 3, 3, 6, 6, 7, 7, 10, 10, 11, 11, 14, 14, 15, 15);
    __m256i twice = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)from)), order);
    __m256i run; // of each byte's two copies, one keeps its low half and the other its high half
    if (high_first) run = _mm256_srli_epi16(twice, 12) | (twice & _mm256_set1_epi16(0x0f00));
    else run = (twice & _mm256_set1_epi16(0x000f)) | (_mm256_srli_epi16(twice, 4) & _mm256_set1_epi16(0x0f00));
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
    int first = high_first * 4, second = 4 - first;
    EACH_VECTOR(v) {
        uint8_t a = from[2 * v], b = from[2 * v + 1];
        out[v] = (floats){t[a >> first & 15], t[a >> second & 15], t[b >> first & 15], t[b >> second & 15]};
    }
#endif
}
