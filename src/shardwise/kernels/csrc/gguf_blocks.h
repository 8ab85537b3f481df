// GGUF's block types. Each function gives the values of one run, and returns the scale that they still need.
// formats/gguf/matrix.py has the same layouts in torch.
#pragma once
#include "codes.h"

// A float16 scale, and 32 signed bytes.
INLINE float q8_0(const uint8_t *block, floats out[VECTORS]) {
    bytes_to_floats(block + 2, out);
    return float16_at(block);
}

// A float16 scale, and 32 codes of 4 bits that are 8 too high.
INLINE float q4_0(const uint8_t *block, floats out[VECTORS]) {
#if LANES == 16
    pick_split_nibbles(COUNTING - 8, block + 2, out);
#else
    codes_less(8, split_nibbles(block + 2), out);
#endif
    return float16_at(block);
}

// A float16 scale, the fifth bits of 32 codes, and their other four. The codes are 16 too high.
INLINE codes q5_0_codes(const uint8_t *block) {
    const uint8_t *fifth = block + 2;
#if LANES >= 8
    codes order = {0, IN_EACH_BYTE(1), IN_EACH_BYTE(2), IN_EACH_BYTE(3)};
    __m256i spread = _mm256_shuffle_epi8(_mm256_broadcastd_epi32(_mm_loadu_si128((const void *)fifth)), (__m256i)order);
    // This gives 16 where a bit is set, and 0 elsewhere. The highest bit is a sign, which turns -16 into 16.
    codes sixteens = (codes){0} + 0xf010101010101010, bits = (codes)spread & 0x8040201008040201;
    return split_nibbles(block + 6) | (codes)_mm256_sign_epi8((__m256i)sixteens, (__m256i)bits);
#else
    codes spread = {IN_EACH_BYTE(fifth[0]), IN_EACH_BYTE(fifth[1]), IN_EACH_BYTE(fifth[2]), IN_EACH_BYTE(fifth[3])};
    codes in_top_bits = (spread & 0x8040201008040201) + IN_EACH_BYTE(0x7f);
    return split_nibbles(block + 6) | (in_top_bits >> 3 & IN_EACH_BYTE(16));
#endif
}

INLINE float q5_0(const uint8_t *block, floats out[VECTORS]) {
#if LANES == 16
    const uint8_t *fifth = block + 2;
    pick_split_nibbles(COUNTING - 16, block + 6, out);
    EACH_VECTOR(v) out[v] = _mm512_mask_add_ps(out[v], fifth[2 * v] | fifth[2 * v + 1] << 8, out[v], broadcast(16));
#else
    codes_less(16, q5_0_codes(block), out);
#endif
    return float16_at(block);
}

// An E8M0 scale, and 32 E2M1 codes. Twice their values are integers.
INLINE float gguf_mxfp4(const uint8_t *block, floats out[VECTORS]) {
    static const int8_t twice[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
#if LANES == 16
    pick_split_nibbles(to_floats(load_bytes(twice)), block + 1, out);
#elif LANES == 8
    __m256i table = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)twice));
    codes_less(0, (codes)_mm256_shuffle_epi8(table, (__m256i)split_nibbles(block + 1)), out);
#else
    int8_t values[RUN];
    for (int i = 0; i < RUN; i++) values[i] = twice[block[1 + i % 16] >> i / 16 * 4 & 15];
    bytes_to_floats(values, out);
#endif
    return e8m0_values[block[0]];
}

// The K types have 8 runs in a block, with 16 small integer factors that the block's float16 scales multiply.
// Their functions apply those factors, and leave no scale.

// Q4_K and Q5_K: 8 scales and then 8 minimums, of 6 bits. The last four of each are split over two bytes.
INLINE void scales_and_minimums(const uint8_t *block, float factors[16]) {
    uint32_t packed[3], plain[4];
    memcpy(packed, block + 4, sizeof packed);
    UNROLL for (int i = 0; i < 2; i++) {
        plain[2 * i] = packed[i] & 0x3f3f3f3f;
        plain[2 * i + 1] = (packed[2] >> 4 * i & 0x0f0f0f0f) | (packed[i] >> 2 & 0x30303030);
    }
#if LANES == 16
    floats both = _mm512_mask_blend_ps(0xff00, broadcast(float16_at(block)), broadcast(float16_at(block + 2)));
    *(floats *)factors = to_floats(load_bytes(plain)) * both;
#else
    UNROLL for (int i = 0; i < 16; i += LANES)
        *(floats *)(factors + i) = to_floats(load_bytes((int8_t *)plain + i)) * float16_at(block + i / 8 * 2);
#endif
}

// Two runs share 32 bytes, the first in their low halves.
INLINE void q4_k(const uint8_t *block, int run, const float factors[16], floats out[VECTORS]) {
    const uint8_t *from = block + 16 + run / 2 * RUN;
#if LANES == 16
    floats table = COUNTING * factors[run] - factors[8 + run];
    EACH_VECTOR(v) out[v] = pick(table, load_bytes(from + v * LANES) >> run % 2 * 4);
#else
    codes_less(0, field(from, run % 2 * 4, 4, 0), out);
    EACH_VECTOR(v) out[v] = out[v] * factors[run] - factors[8 + run];
#endif
}

// The same, after 32 bytes that hold a fifth bit for each run.
INLINE codes q5_k_codes(const uint8_t *block, int run) {
    return field(block + 48 + run / 2 * RUN, run % 2 * 4, 4, 0) | field(block + 16, run, 1, 4);
}

INLINE void q5_k(const uint8_t *block, int run, const float factors[16], floats out[VECTORS]) {
    codes_less(0, q5_k_codes(block, run), out);
    EACH_VECTOR(v) out[v] = out[v] * factors[run] - factors[8 + run];
}

// Q6_K: a signed byte for each 16 codes.
INLINE void q6_k_scales(const uint8_t *block, float factors[16]) {
    UNROLL for (int i = 0; i < 16; i += LANES)
        *(floats *)(factors + i) = to_floats(load_bytes(block + 192 + i)) * float16_at(block + 208);
}

// Four runs share 64 bytes for their low four bits, and 32 for their high two. The codes are 32 too high.
INLINE codes q6_k_codes(const uint8_t *block, int run) {
    codes low = field(block + run / 4 * 64 + run % 2 * RUN, run % 4 / 2 * 4, 4, 0);
    return low | field(block + 128 + run / 4 * RUN, run % 4 * 2, 2, 4);
}

INLINE void q6_k(const uint8_t *block, int run, const float factors[16], floats out[VECTORS]) {
    codes_less(32, q6_k_codes(block, run), out);
    EACH_VECTOR(v) out[v] *= factors[2 * run + v * LANES / 16];
}
