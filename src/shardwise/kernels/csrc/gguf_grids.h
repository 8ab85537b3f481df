// GGUF's block types that store an index into a grid for each 4 or 8 numbers. The table is that grid, in signed bytes.
// A stored scale s stands for 2 s + 1 units.
#pragma once
#include "codes.h"

INLINE uint64_t eight_numbers(const struct place *at, uint32_t index) { return ((const uint64_t *)at->table)[index]; }
INLINE uint32_t four_numbers(const struct place *at, uint32_t index) { return ((const uint32_t *)at->table)[index]; }

INLINE void set_odd(float *to, eight_ints scales, float unit) { set_eight(to, scales + scales + 1, unit); }

// 16 scales of 4 bits.
INLINE void set_sixteen_odd(struct factors *f, const uint8_t *from, float unit) {
    UNROLL for (int i = 0; i < 2; i++) set_odd(f->scales + 8 * i, fields(u32_at(from + 4 * i), 4), unit);
}

INLINE struct run negated_where(codes mask, codes run) {
    return of_signed((codes)((signed_codes)(run ^ mask) - (signed_codes)mask));
}

// A word has four fields of 7 signs, and then a scale.
INLINE codes masks_of_word(uint32_t word) {
#define MASK(i) sign_masks[word >> 7 * i & 127]
    return (codes)FOUR(MASK);
#undef MASK
}

// A float16 unit, 32 low bytes of indices, and 16 bits for each run: the high three of its indices, a scale of 3 bits,
// and whether an eighth is taken from each number or added to it.
DECODER(IQ1_S) {
    if (run == 0) {
        typedef int16_t eight_shorts __attribute__((vector_size(16), aligned(1), may_alias));
        eight_ints all = __builtin_convertvector(*(const eight_shorts *)(block + 34), eight_ints);
        set_odd(f->scales, all >> 12 & 7, float16_at(block));
        *(eight_floats *)f->offsets = *(eight_floats *)f->scales * as_floats(all >> 15 | 1) * 0.125f;
    }
    uint32_t high = u16_at(block + 34 + 2 * run);
#define ENTRY(i) eight_numbers(at, block[2 + 4 * run + i] | (high >> 3 * i & 7) << 8)
    return of_signed((codes)FOUR(ENTRY));
#undef ENTRY
}

// 32 low bytes of indices, and 4 bits for each: its high three, and whether its eighth is taken or added. Each of the
// last four pairs of bytes has four scales of 3 bits and a quarter of the float16 unit. The integers are eighths.
DECODER(IQ1_M) {
    if (run == 0) {
        uint64_t all = u64_at(block + 48);
        float unit = float16_values[(all >> 12 & 15) | (all >> 24 & 0xf0) | (all >> 36 & 0xf00) | (all >> 48 & 0xf000)];
        UNROLL for (int i = 0; i < 2; i++, all >>= 32)
            set_odd(f->scales + 8 * i, fields((all & 0xfff) | (all >> 4 & 0xfff000), 3), unit / 8);
    }
    uint16_t high = u16_at(block + 32 + 2 * run);
#define ENTRY(i) eight_numbers(at, block[4 * run + i] | (high >> 4 * i & 7) << 8)
    struct run whole = of_signed((codes)FOUR(ENTRY));
#undef ENTRY
    unsigned_shorts to_the_top = (unsigned_shorts)((codes){1 << 12, 1 << 8, 1 << 4, 1} * 0x0001000100010001);
    shorts eighth = (shorts)(to_the_top * high) >> 15 | 1;
    return (struct run){whole.even * 8 + eighth, whole.odd * 8 + eighth};
}

// A float16 unit, and for each run four indices of a byte and a word of signs and scale.
DECODER(IQ2_XXS) {
#define WORD(i) u32_at(block + 6 + 8 * i)
    if (run == 0) set_odd(f->scales, (eight_ints)((eight_words)EIGHT(WORD) >> 28), float16_at(block) / 8);
#define ENTRY(i) eight_numbers(at, block[2 + 8 * run + i])
    return negated_where(masks_of_word(WORD(run)), (codes)FOUR(ENTRY));
#undef ENTRY
#undef WORD
}

// A float16 unit, 32 indices of 9 bits that each have 7 signs above them, and 16 scales.
DECODER(IQ2_XS) {
    if (run == 0) set_sixteen_odd(f, block + 66, float16_at(block) / 8);
#define ENTRY(i) eight_numbers(at, u16_at(block + 2 + 8 * run + 2 * i) & 511)
#define MASK(i) sign_masks[u16_at(block + 2 + 8 * run + 2 * i) >> 9]
    return negated_where((codes)FOUR(MASK), (codes)FOUR(ENTRY));
#undef MASK
#undef ENTRY
}

// A float16 unit, 32 low bytes of indices, a sign for each number, the indices' high two bits, and 16 scales.
DECODER(IQ2_S) {
    if (run == 0) set_sixteen_odd(f, block + 74, float16_at(block) / 8);
#define ENTRY(i) eight_numbers(at, block[2 + 4 * run + i] | (block[66 + run] >> 2 * i & 3) << 8)
    return negated_where(mask_of(u32_at(block + 34 + 4 * run)), (codes)FOUR(ENTRY));
#undef ENTRY
}

// A float16 unit, 64 indices of a byte, and for each run a word of signs and scale.
DECODER(IQ3_XXS) {
    if (run == 0) set_odd(f->scales, (eight_ints)(*(const eight_words *)(block + 66) >> 28), float16_at(block) / 4);
#define ENTRY(i) four_numbers(at, block[2 + 8 * run + i])
    return negated_where(masks_of_word(u32_at(block + 66 + 4 * run)), (codes)(eight_words)EIGHT(ENTRY));
#undef ENTRY
}

// A float16 unit, 64 low bytes of indices, their ninth bits, a sign for each number, and 8 scales of 4 bits.
DECODER(IQ3_S) {
    if (run == 0) set_odd(f->scales, fields(u32_at(block + 106), 4), float16_at(block));
#define ENTRY(i) four_numbers(at, block[2 + 8 * run + i] | (block[66 + run] << (8 - i) & 256))
    return negated_where(mask_of(u32_at(block + 74 + 4 * run)), (codes)(eight_words)EIGHT(ENTRY));
#undef ENTRY
}
