// Roughly y = x W^T + bias, for a few rows and a draft's 4-bit W in blocks of 64. Each block of x is rounded to 8 bits
// and the table to 7, which gives 32 products in an instruction. With AVX2 that is twice as fast as 16 bits.
#include "codes.h"

#if LANES == 8
#define GROUP 64
#define MOST_INPUTS 32768
#define MOST_ROWS 8
#define ROWS 4 // of x, taken at once
#define HALF 63 // the table's 1, and the offset that makes it unsigned

// A byte of W holds an even and an odd code.
struct rounded {
    __m256i even, odd, offset;
    floats scale;
};

static void round_block(const float *x, struct rounded *to) {
    float largest = 1e-30f;
    for (int i = 0; i < GROUP; i++) largest = __builtin_fabsf(x[i]) > largest ? __builtin_fabsf(x[i]) : largest;
    __m256i pairs[4];
    UNROLL for (int i = 0; i < 4; i++)
        pairs[i] = _mm256_packs_epi32(_mm256_cvtps_epi32(load(x + 16 * i, FLOAT32) * (127 / largest)),
                                      _mm256_cvtps_epi32(load(x + 16 * i + 8, FLOAT32) * (127 / largest)));
    // Packing works within halves of a vector, so it leaves groups of four out of order.
    __m256i in_order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7), halves[2];
    __m256i apart = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
    UNROLL for (int i = 0; i < 2; i++) {
        __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(pairs[2 * i], pairs[2 * i + 1]), in_order);
        halves[i] = _mm256_permute4x64_epi64(_mm256_shuffle_epi8(bytes, apart), 0xd8);
    }
    to->even = _mm256_permute2x128_si256(halves[0], halves[1], 0x20);
    to->odd = _mm256_permute2x128_si256(halves[0], halves[1], 0x31);
    __m256i one = _mm256_set1_epi8(1);
    __m256i sums = _mm256_add_epi16(_mm256_maddubs_epi16(one, to->even), _mm256_maddubs_epi16(one, to->odd));
    to->offset = _mm256_madd_epi16(sums, _mm256_set1_epi16(-HALF));
    to->scale = broadcast(largest / (127 * HALF));
}

INLINE ints dots(__m256i weights, __m256i x) {
    return (ints)_mm256_madd_epi16(_mm256_maddubs_epi16(weights, x), _mm256_set1_epi16(1));
}

INLINE void dot_outputs(int rows, const struct product *p, const struct rounded (*x)[ROWS], __m256i table, float *y,
                        int64_t first, int64_t end) {
    int64_t blocks = p->inputs / GROUP;
    const uint8_t *from = (const uint8_t *)p->weight.data + first * p->weight.stride;
    const stored_float *scales = (const stored_float *)p->weight.scales + first * blocks;
    for (int64_t output = first; output < end; output++) {
        floats sums[ROWS] = {0};
        for (int64_t block = 0; block < blocks; block++, from += GROUP / 2) {
            __builtin_prefetch(from + 2 * LOOKAHEAD, 0, 2);
            __m256i even = _mm256_shuffle_epi8(table, (__m256i)field(from, 4, 4, 0));
            __m256i odd = _mm256_shuffle_epi8(table, (__m256i)field(from, 0, 4, 0));
            floats scale = broadcast(*scales++);
            UNROLL for (int r = 0; r < rows; r++) {
                const struct rounded *own = &x[block][r];
                ints sum = dots(even, own->even) + dots(odd, own->odd) + (ints)own->offset;
                sums[r] += __builtin_convertvector(sum, floats) * (scale * own->scale);
            }
        }
        UNROLL for (int r = 0; r < rows; r++)
            y[r * p->outputs + output] = sum_lanes(sums[r]) + (p->bias ? p->bias[output] : 0);
    }
}

static void rough_work(const void *job, int64_t part, int64_t parts) {
    const struct product p = *(const struct product *)job;
    struct rounded x[MOST_INPUTS / GROUP][ROWS];
    uint8_t table[32];
    for (int i = 0; i < 32; i++) table[i] = ((const float *)p.weight.table)[i % 16] * HALF + HALF + 0.5f;
    for (int64_t row = 0; row < p.rows; row += ROWS) {
        for (int r = 0; r < MIN(ROWS, p.rows - row); r++)
            for (int64_t block = 0; block < p.inputs / GROUP; block++)
                round_block(p.x + (row + r) * p.inputs + block * GROUP, &x[block][r]);
        FOR_ROWS(p.rows - row, dot_outputs, &p, x, _mm256_loadu_si256((const void *)table), p.y + row * p.outputs,
                 p.outputs * part / parts, p.outputs * (part + 1) / parts)
    }
}
#endif

int rough_rows(const struct product *p, int threads) {
#if LANES == 8
    if (1 << p->weight.block_bits == GROUP && p->inputs % GROUP == 0 && p->inputs <= MOST_INPUTS && p->rows <= MOST_ROWS)
        return run_in_parallel(rough_work, p, threads), 1;
#endif
    return 0;
}
