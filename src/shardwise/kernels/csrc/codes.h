// What the integer formats' decoders are written in. Each decodes a run of 32 numbers, at this width in every build.
#pragma once
#include "matrix.h"

#define RUNS (BLOCK / RUN)
#define IN_EACH_BYTE(byte) ((uint64_t)(byte) * UINT64_C(0x0101010101010101))
#define RUN_WIDE __attribute__((vector_size(RUN), aligned(1), may_alias))

// A run's codes, one in each byte. Processors cannot shift bytes, so they are shifted eight together and masked.
typedef uint64_t codes RUN_WIDE;
typedef int8_t signed_codes RUN_WIDE;
typedef int16_t shorts RUN_WIDE;
typedef uint16_t unsigned_shorts RUN_WIDE;
typedef int32_t eight_ints RUN_WIDE;
typedef uint32_t eight_words RUN_WIDE;
typedef float eight_floats RUN_WIDE;

// Initialisers that apply a macro to each index.
#define FOUR_FROM(entry, i) entry((i)), entry((i + 1)), entry((i + 2)), entry((i + 3))
#define FOUR(entry) {FOUR_FROM(entry, 0)}
#define EIGHT(entry) {FOUR_FROM(entry, 0), FOUR_FROM(entry, 4)}
#define SIXTEEN(entry) {FOUR_FROM(entry, 0), FOUR_FROM(entry, 4), FOUR_FROM(entry, 8), FOUR_FROM(entry, 12)}

// Eight lanes, with each two that are `by` apart exchanged.
#define SWAPPED(v, by) {v[0 ^ by], v[1 ^ by], v[2 ^ by], v[3 ^ by], v[4 ^ by], v[5 ^ by], v[6 ^ by], v[7 ^ by]}

// A run's integers, which lie within 255 of zero. Parting the even from the odd needs no shuffle.
struct run {
    shorts even, odd;
};

// A number is its integer times its group's scale, plus its group's offset. A block has 8 or 16 groups.
struct factors {
    float scales[2 * RUNS], offsets[2 * RUNS];
};

// Where a block lies, for the formats that keep their scales apart, and the matrix's `table`.
struct place {
    const void *table;
    const uint8_t *scales; // the row's
    int64_t first;         // the index of the row's first scale or number, for formats that need it
    uint64_t column, block_bits;
    float unit; // what all of NVFP4's scales are multiplied by
};

// Gives the integers of the 32 numbers that are run `run` of a block of 256, and sets their factors. `block` points to
// the format's own block that holds them. If that has all 256 numbers, run 0 sets the factors of all the runs.
#define DECODER(name) \
    INLINE struct run decode_##name(const uint8_t *block, int run, const struct place *at, struct factors *f)

INLINE uint16_t u16_at(const uint8_t *from) { uint16_t value; return memcpy(&value, from, 2), value; }
INLINE uint32_t u32_at(const uint8_t *from) { uint32_t value; return memcpy(&value, from, 4), value; }
INLINE uint64_t u64_at(const uint8_t *from) { uint64_t value; return memcpy(&value, from, 8), value; }

// Scales by their bits; all but float16's are halved. Looking one up takes none of the vector units, which are
// the bottleneck. A sign mask has a byte of ones for each of 7 bits, and one more that makes their count even.
#pragma GCC visibility push(hidden)
extern float float16_values[1 << 16], e8m0_values[1 << 8], e4m3_values[1 << 8], ue4m3_values[1 << 8];
extern uint64_t sign_masks[1 << 7];
#pragma GCC visibility pop

INLINE float float16_at(const uint8_t *from) { return float16_values[u16_at(from)]; }

#if defined(__AVX2__)
INLINE codes twice(const void *sixteen) { return (codes)_mm256_broadcastsi128_si256(_mm_loadu_si128(sixteen)); }

// A table's entries for codes below 16. The table has 16 bytes.
INLINE codes look_up(const void *table, codes run) {
    return (codes)_mm256_shuffle_epi8((__m256i)twice(table), (__m256i)run);
}

// Each byte of a word, eight times.
INLINE codes spread(uint32_t word) {
    codes order = {0, IN_EACH_BYTE(1), IN_EACH_BYTE(2), IN_EACH_BYTE(3)};
    return (codes)_mm256_shuffle_epi8(_mm256_set1_epi32(word), (__m256i)order);
}

INLINE shorts even_signed_bytes(codes run) { return (shorts)_mm256_maddubs_epi16(_mm256_set1_epi16(1), (__m256i)run); }

INLINE unsigned_shorts sixteen_bytes(const void *from) {
    return (unsigned_shorts)_mm256_cvtepu8_epi16(_mm_loadu_si128(from));
}

INLINE eight_ints signed_bytes(uint64_t bytes) { return (eight_ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes)); }

// The sum of each two neighbouring products.
INLINE eight_ints run_products(shorts a, shorts b) { return (eight_ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

INLINE eight_floats four_of_each(const float *two) {
    return (eight_floats)_mm256_blend_ps(_mm256_set1_ps(two[0]), _mm256_set1_ps(two[1]), 0xf0);
}
#else
INLINE codes twice(const void *sixteen) {
    uint64_t low = u64_at(sixteen), high = u64_at((const uint8_t *)sixteen + 8);
    return (codes){low, high, low, high};
}

INLINE codes look_up(const void *table, codes run) {
    uint8_t bytes[RUN];
    *(codes *)bytes = run;
#if defined(__aarch64__)
    UNROLL for (int i = 0; i < RUN; i += 16) vst1q_u8(bytes + i, vqtbl1q_u8(vld1q_u8(table), vld1q_u8(bytes + i)));
#else
    for (int i = 0; i < RUN; i++) bytes[i] = ((const uint8_t *)table)[bytes[i]];
#endif
    return *(codes *)bytes;
}

INLINE codes spread(uint32_t word) {
    return (codes){word & 255, word >> 8 & 255, word >> 16 & 255, word >> 24} * IN_EACH_BYTE(1);
}

INLINE shorts even_signed_bytes(codes run) { return (shorts)((unsigned_shorts)run << 8) >> 8; }

INLINE unsigned_shorts sixteen_bytes(const void *from) {
    typedef uint8_t sixteen __attribute__((vector_size(16), aligned(1), may_alias));
    return __builtin_convertvector(*(const sixteen *)from, unsigned_shorts);
}

INLINE eight_ints signed_bytes(uint64_t bytes) {
    typedef int8_t eight __attribute__((vector_size(8)));
    return __builtin_convertvector((eight)bytes, eight_ints);
}

INLINE eight_ints run_products(shorts a, shorts b) {
    union { shorts whole; ints halves[2]; } left = {a}, right = {b};
    UNROLL for (int i = 0; i < 2; i++) left.halves[i] = pair_products(left.halves[i], right.halves[i]);
    return (eight_ints)left.whole;
}

INLINE eight_floats four_of_each(const float *two) {
    return (eight_floats){two[0], two[0], two[0], two[0], two[1], two[1], two[1], two[1]};
}
#endif

INLINE eight_floats as_floats(eight_ints integers) { return __builtin_convertvector(integers, eight_floats); }

INLINE void set_eight(float *to, eight_ints integers, float factor) { *(eight_floats *)to = as_floats(integers) * factor; }

// The eight lowest fields of a word.
INLINE eight_ints fields(uint32_t word, int bits) {
    return (eight_ints)(((eight_words){0} + word) >> (eight_words){0, 1, 2, 3, 4, 5, 6, 7} * bits) & ((1 << bits) - 1);
}

// `count` bits of each of 32 bytes, moved from bit `at` to bit `to`.
INLINE codes field(const uint8_t *from, int at, int count, int to) {
    codes all = *(const codes *)from;
    return (at > to ? all >> (at - to) : all << (to - at)) & IN_EACH_BYTE(((1 << count) - 1) << to);
}

// The low halves of 16 bytes, then their high halves.
INLINE codes split_nibbles(const uint8_t *from) { return twice(from) >> (codes){0, 0, 4, 4} & IN_EACH_BYTE(15); }

// The low half and then the high half of each of 16 bytes.
INLINE codes paired_nibbles(const uint8_t *from) {
    unsigned_shorts both = sixteen_bytes(from);
    return (codes)(both | both << 4) & IN_EACH_BYTE(15);
}

// A byte of ones for each bit that is set.
INLINE codes mask_of(uint32_t bits) {
    codes own = (codes){0} + 0x8040201008040201;
    return (codes)((signed_codes)(spread(bits) & own) == (signed_codes)own);
}

INLINE struct run of_unsigned(codes run) { return (struct run){(shorts)run & 255, (shorts)((unsigned_shorts)run >> 8)}; }

INLINE struct run of_signed(codes run) { return (struct run){even_signed_bytes(run), (shorts)run >> 8}; }

INLINE struct run codes_less(int8_t zero, codes run) { return of_signed((codes)((signed_codes)run - zero)); }

// Twice the value of each E2M1 code, which is an integer.
INLINE struct run of_e2m1(codes run) {
    static const int8_t doubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return of_signed(look_up(doubled, run));
}
