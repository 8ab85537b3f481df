// Fills the tables of codes.h when the library is loaded.
#include "codes.h"

float float16_values[1 << 16], e8m0_values[1 << 8];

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
}
