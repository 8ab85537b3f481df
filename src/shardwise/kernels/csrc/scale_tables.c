// Fills the tables of codes.h when the library is loaded.
#include "codes.h"

float float16_values[1 << 16], e8m0_values[1 << 8], e4m3_values[1 << 8], ue4m3_values[1 << 8];
uint64_t sign_masks[1 << 7];

static __attribute__((constructor)) void fill_scale_tables(void) {
    for (int first = 0; first < 1 << 16; first += LANES) {
        uint16_t bits[LANES];
        for (int lane = 0; lane < LANES; lane++) bits[lane] = first + lane;
        *(floats *)(float16_values + first) = load(bits, FLOAT16);
    }
    for (uint32_t exponent = 0; exponent < 1 << 8; exponent++) {
        uint32_t bits = exponent < 2 ? 1u << (21 + exponent) : (exponent - 1) << 23; // the first two are subnormal
        memcpy(e8m0_values + exponent, &bits, sizeof bits);
    }
    for (int code = 0; code < 1 << 8; code++) {
        float half = float16_values[code % 128 << 7] * 128; // as float16's, its fields are a 256th of its value
        e4m3_values[code] = code % 128 == 127 ? __builtin_nanf("") : code < 128 ? half : -half;
        ue4m3_values[code] = code == 127 ? 0 : half; // as GGUF reads it
    }
    for (int signs = 0; signs < 1 << 7; signs++)
        for (int bit = 0; bit < 8; bit++)
            if (bit < 7 ? signs >> bit & 1 : __builtin_parity(signs)) sign_masks[signs] |= UINT64_C(255) << 8 * bit;
}
