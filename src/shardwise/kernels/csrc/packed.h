// Reads a row of any packed format, block by block, and each block run by run.
#pragma once
#include "gguf_blocks.h"

struct cursor {
    const uint8_t *block;
    const char *scales; // the row's, if they are kept apart
    int64_t first;      // the index of the row's first number, where blocks run on from row to row; INT4's first group
};

INLINE struct cursor cursor_at(enum dtype dtype, const struct matrix *m, int64_t row, int64_t column) {
    struct cursor c = {(const uint8_t *)m->data + row * m->stride + bytes_of(dtype, column), m->scales, 0};
    if (dtype == FOUR_BITS) c.first = row * m->stride * 2;
    if (dtype == INT4) c.first = row * m->scales_stride / (int64_t)sizeof(float);
    if (dtype == MXFP4) c.scales += row * m->scales_stride;
    if (dtype == INT8 || dtype == FP8) c.scales += (uint32_t)row / (uint32_t)m->block_rows * m->scales_stride;
    return c;
}

INLINE void next_block(enum dtype dtype, struct cursor *c) { c->block += bytes_of(dtype, block_length(dtype)); }

INLINE struct table table_for(enum dtype dtype, const struct matrix *m) {
    static const float twice_e2m1[16] = {0, 1, 2, 3, 4, 6, 8, 12, -0.f, -1, -2, -3, -4, -6, -8, -12};
    static const float counting[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return table_of(dtype == FOUR_BITS ? m->table : dtype == INT4 ? counting : twice_e2m1);
}

INLINE int has_factors(enum dtype dtype) { return block_length(dtype) > RUN; }

INLINE void read_factors(enum dtype dtype, const struct cursor *c, float (*factors)[16]) {
    if (!has_factors(dtype)) return;
    if (dtype == Q6_K) q6_k_scales(c->block, *factors);
    else scales_and_minimums(c->block, *factors);
    THROUGH_MEMORY(*factors);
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

// The values of one run of the cursor's block, which starts at `column`. It returns the scale that they still need.
INLINE float decode(enum dtype dtype, const struct matrix *m, const struct table *table, const struct cursor *c,
                    uint64_t column, int run, const float factors[16], floats out[VECTORS]) {
    const stored_float *scales = (const stored_float *)c->scales;
    switch (dtype) {
    case FOUR_BITS: return look_up_pairs(table, c->block, 1, out), scales[(c->first + column) >> m->block_bits];
    case MXFP4: return look_up_pairs(table, c->block, 0, out), e8m0_values[(uint8_t)c->scales[column / RUN]];
    case INT4: {
        int64_t group = c->first + (column >> m->block_bits);
        float zero = m->table ? ((const uint8_t *)m->table)[group] : 8;
        look_up_pairs(table, c->block, 0, out);
        EACH_VECTOR(v) out[v] -= zero;
        return scales[group];
    }
    case INT8: return bytes_to_floats(c->block, out), scales[column >> m->block_bits];
    case FP8: return fp8(c->block, out), scales[column >> m->block_bits];
    case Q8_0: return q8_0(c->block, out);
    case Q4_0: return q4_0(c->block, out);
    case Q5_0: return q5_0(c->block, out);
    case GGUF_MXFP4: return gguf_mxfp4(c->block, out);
    case Q4_K: return q4_k(c->block, run, factors, out), 1;
    case Q5_K: return q5_k(c->block, run, factors, out), 1;
    default: return q6_k(c->block, run, factors, out), 1;
    }
}

// Asks for the bytes that lie a little after the cursor's block. A prefetch past the end of a mapping is harmless.
INLINE void prefetch_after(enum dtype dtype, const struct cursor *c) {
    UNROLL for (int at = 0; at < bytes_of(dtype, block_length(dtype)); at += 64)
        __builtin_prefetch(c->block + LOOKAHEAD + at, 0, 2);
}

// A `work_function` for any `struct product` with a packed weight.
void packed_tiles_work(const void *job, int64_t part, int64_t parts);

// A faster one for AVX2, if x is one row of at most MOST_ARRANGED inputs, and W is [out, in] in one of these formats.
#define MOST_ARRANGED 32768
INLINE int suits_one_row_avx2(enum dtype dtype) { return dtype >= INT8 && dtype != GGUF_MXFP4; }
void one_row_avx2_work(const void *job, int64_t part, int64_t parts);
