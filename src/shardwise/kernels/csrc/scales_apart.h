// The integer formats that keep their scales apart from their codes. formats/*/matrix.py has their layouts in torch.
#pragma once
#include "codes.h"

INLINE struct place place_of(enum dtype dtype, const struct matrix *m, int64_t row) {
    struct place at = {m->table, (const uint8_t *)m->scales, .block_bits = m->block_bits};
    if (dtype == FORMAT_draft) at.first = row * m->stride * 2; // its blocks run on from row to row
    if (dtype == FORMAT_int4) at.first = row * m->scales_stride / (int64_t)sizeof(float);
    if (dtype == FORMAT_mxfp4 || dtype == FORMAT_nvfp4) at.scales += row * m->scales_stride;
    if (dtype == FORMAT_int8) at.scales += (uint32_t)row / (uint32_t)m->block_rows * m->scales_stride;
    if (dtype == FORMAT_nvfp4) at.unit = 1 / *(const stored_float *)m->table;
    return at;
}

INLINE float scale_at(const struct place *at, uint64_t index) { return ((const stored_float *)at->scales)[index]; }

// The table has a zero point for each scale. Without one, the middle code stands for zero.
DECODER(int4) {
    int64_t group = at->first + ((at->column + run * RUN) >> at->block_bits);
    int16_t zero = at->table ? ((const uint8_t *)at->table)[group] : 8;
    shorts both = (shorts)sixteen_bytes(block);
    f->scales[run] = scale_at(at, group);
    return (struct run){(both & 15) - zero, (both >> 4) - zero};
}

DECODER(int8) {
    f->scales[run] = scale_at(at, (at->column + run * RUN) >> at->block_bits);
    return of_signed(*(const codes *)block);
}

DECODER(mxfp4) {
    f->scales[run] = e8m0_values[at->scales[at->column / RUN + run]];
    return of_e2m1(paired_nibbles(block));
}

// The scales are E4M3, and the table is the one number that divides them all.
DECODER(nvfp4) {
    UNROLL for (int i = 2 * run; i < 2 * run + 2; i++)
        f->scales[i] = e4m3_values[at->scales[at->column / 16 + i]] * at->unit;
    return of_e2m1(paired_nibbles(block));
}

// NF4 with its values rounded to 127ths, which suits a draft. The first of two codes is a byte's high half.
DECODER(draft) {
    static const int8_t rounded[16] = {-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127};
    f->scales[run] = scale_at(at, (at->first + at->column + run * RUN) >> at->block_bits) * (1.f / 127);
    struct run swapped = of_signed(look_up(rounded, paired_nibbles(block)));
    return (struct run){swapped.odd, swapped.even};
}
