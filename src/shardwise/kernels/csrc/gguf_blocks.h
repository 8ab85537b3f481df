// GGUF's block types that store a code for each number.
#pragma once
#include "codes.h"

// A float16 scale, and 32 codes of 4 bits that are 8 too high.
DECODER(Q4_0) {
    f->scales[run] = float16_at(block);
    return codes_less(8, split_nibbles(block + 2));
}

// A float16 scale and offset, and 32 codes of 4 bits.
DECODER(Q4_1) {
    f->scales[run] = float16_at(block), f->offsets[run] = float16_at(block + 2);
    return of_unsigned(split_nibbles(block + 4));
}

// A float16 scale, the fifth bits of 32 codes, and their other four. The codes are 16 too high.
DECODER(Q5_0) {
    f->scales[run] = float16_at(block);
    return of_signed(split_nibbles(block + 6) | (~mask_of(u32_at(block + 2)) & IN_EACH_BYTE(0xf0)));
}

// A float16 scale and offset, the fifth bits of 32 codes, and their other four.
DECODER(Q5_1) {
    f->scales[run] = float16_at(block), f->offsets[run] = float16_at(block + 2);
    return of_unsigned(split_nibbles(block + 8) | (mask_of(u32_at(block + 4)) & IN_EACH_BYTE(16)));
}

// A float16 scale, and 32 signed bytes.
DECODER(Q8_0) {
    f->scales[run] = float16_at(block);
    return of_signed(*(const codes *)(block + 2));
}

// An E8M0 scale, and 32 E2M1 codes.
DECODER(MXFP4) {
    f->scales[run] = e8m0_values[block[0]];
    return of_e2m1(split_nibbles(block + 1));
}

// Four UE4M3 scales. Each has 8 bytes of E2M1 codes, whose low halves come first.
DECODER(NVFP4) {
    UNROLL for (int i = 2 * run; i < 2 * run + 2; i++) f->scales[i] = ue4m3_values[block[i % 4]];
    uint64_t first = u64_at(block + 4 + run % 2 * 16), second = u64_at(block + 12 + run % 2 * 16);
    return of_e2m1((codes){first, first, second, second} >> (codes){0, 4, 0, 4} & IN_EACH_BYTE(15));
}

// 16 bytes that each hold a 4-bit scale and minimum, 2-bit codes, and the float16 units of the scales and minimums.
// Four runs share 32 bytes. Their codes stay where they are in a byte, and the scales make up for that.
DECODER(Q2_K) {
    UNROLL for (int i = 0; run == 0 && i < 16; i += 8) {
        eight_ints both = signed_bytes(u64_at(block + i));
        set_eight(f->scales + i, (both & 15) << (eight_ints){6, 6, 4, 4, 2, 2, 0, 0}, float16_at(block + 80) / 64);
        set_eight(f->offsets + i, both >> 4 & 15, -float16_at(block + 82));
    }
    shorts all = *(const shorts *)(block + 16 + run / 4 * RUN), mask = (shorts){0} + (int16_t)(3 << run % 4 * 2);
    return (struct run){all & mask, all >> 8 & mask};
}

// The codes' third bits, their other two, 16 scales of 6 bits and a float16 unit. The codes are 4 too high, and the
// scales 32. The scales' low four bits come first, and then their high two.
DECODER(Q3_K) {
    UNROLL for (int i = 0; run == 0 && i < 2; i++) {
        uint64_t high = u32_at(block + 104) >> 4 * i, low = u64_at(block + 96) >> 4 * i & IN_EACH_BYTE(15);
        high = (high | high >> 2 << 32) & IN_EACH_BYTE(3);
        set_eight(f->scales + 8 * i, signed_bytes(low | high << 4) - 32, float16_at(block + 108));
    }
    // Runs that lie two apart are put in the halves of the same bytes, as signed numbers of 4 bits.
#define SIGNS(i) (i & 1 ? 0 : 0x0c) | (i & 4 ? 0 : 0xc0)
#define NEXT_SIGNS(i) SIGNS(i / 2)
    static const uint8_t signs[2][16] = {SIXTEEN(SIGNS), SIXTEEN(NEXT_SIGNS)};
    codes low = *(const codes *)(block + 32 + run / 4 * RUN) >> run % 2 * 2 & IN_EACH_BYTE(0x33);
    unsigned_shorts both = (unsigned_shorts)(low | look_up(signs[run % 2], field(block, run / 4 * 4, 4, 0)));
    return (struct run){(shorts)(both << (12 - run % 4 / 2 * 4)) >> 12, (shorts)(both << (4 - run % 4 / 2 * 4)) >> 12};
}

// Two float16 units, and 8 scales and 8 minimums of 6 bits. The last four of each are split over two bytes.
INLINE void scales_and_minimums(const uint8_t *block, struct factors *f) {
    UNROLL for (int i = 0; i < 2; i++) {
        uint32_t first = u32_at(block + 4 + 4 * i);
        uint64_t last = (u32_at(block + 12) >> 4 * i & 0x0f0f0f0f) | (first >> 2 & 0x30303030);
        eight_ints all = signed_bytes((first & 0x3f3f3f3f) | last << 32);
        set_eight(i ? f->offsets : f->scales, all, i ? -float16_at(block + 2) : float16_at(block));
    }
}

// After the scales, two runs share 32 bytes. The second's codes stay in the high halves, and its scale makes up for that.
DECODER(Q4_K) {
    if (run == 0) {
        scales_and_minimums(block, f);
        *(eight_floats *)f->scales *= (eight_floats){1, 0x1p-4f, 1, 0x1p-4f, 1, 0x1p-4f, 1, 0x1p-4f};
    }
    shorts all = *(const shorts *)(block + 16 + run / 2 * RUN), mask = (shorts){0} + (int16_t)(15 << run % 2 * 4);
    return (struct run){all & mask, all >> 8 & mask};
}

// After the scales, 32 bytes hold a fifth bit for each run. Two runs share 32 bytes for their other four.
DECODER(Q5_K) {
    if (run == 0) scales_and_minimums(block, f);
    return of_unsigned(field(block + 48 + run / 2 * RUN, run % 2 * 4, 4, 0) | field(block + 16, run, 1, 4));
}

// The codes' low four bits, their high two, 16 scales of a signed byte and a float16 unit. The codes are 32 too high.
DECODER(Q6_K) {
    UNROLL for (int i = 0; run == 0 && i < 16; i += 8)
        set_eight(f->scales + i, signed_bytes(u64_at(block + 192 + i)), float16_at(block + 208));
    codes low = field(block + run / 4 * 64 + run % 2 * RUN, run % 4 / 2 * 4, 4, 0);
#define TOP(i) (i % 4 - 2) * 16
#define NEXT_TOP(i) TOP(i / 4)
    static const int8_t tops[2][16] = {SIXTEEN(TOP), SIXTEEN(NEXT_TOP)};
    return of_signed(low | look_up(tops[run % 2], field(block + 128 + run / 4 * RUN, run % 4 / 2 * 4, 4, 0)));
}

// A float16 scale, and 32 codes of 4 bits. The table has the 16 signed bytes that they stand for.
DECODER(IQ4_NL) {
    f->scales[run] = float16_at(block);
    return of_signed(look_up(at->table, split_nibbles(block + 2)));
}

// A float16 unit, the high two bits and the low four of 8 scales that are 32 too high, and codes like IQ4_NL's.
DECODER(IQ4_XS) {
    if (run == 0) {
        eight_ints scales = fields(u32_at(block + 4), 4) | fields(u16_at(block + 2), 2) << 4;
        set_eight(f->scales, scales - 32, float16_at(block));
    }
    return of_signed(look_up(at->table, split_nibbles(block + 8 + run * 16)));
}
