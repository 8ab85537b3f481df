// y = x W^T + bias for one row of x with AVX2, where the instructions for each code are the limit, and not memory.
//
// A run's 32 codes are the bytes of one vector. Keeping one byte of each lane is cheaper than spreading the bytes over
// four vectors, but gives every fourth code, times a power of two. So x is first put in that order and divided by
// those powers, which is exact. Offsets and minimums multiply sums of x, and scales multiply a run's dot product.
#include "packed.h"

#if LANES == 8
#define STREAMS 4 // rows of W whose instructions alternate, so that none waits for the one before it
#define EACH_STREAM(s) UNROLL for (int s = 0; s < STREAMS; s++)
#define IN_THIS_ORDER(value) __asm__ volatile("" : "+x"(value)) // or the compiler finishes one stream first

// An FP8 code with its fields in float32's places is 2^-120 of its value. x makes up a part of that, and y the rest.
#define FP8_IN_X 0x1p80f
#define FP8_IN_Y 0x1p40f

struct arranged {
    floats runs[MOST_ARRANGED / RUN][VECTORS + 1]; // the last vector of each is what the codes' offset adds
    float sums[MOST_ARRANGED / RUN];
};

INLINE int is_signed(enum dtype dtype) { return dtype == INT8 || dtype == Q8_0; }

INLINE float offset_of(enum dtype dtype) { return dtype == Q4_0 ? 8 : dtype == Q5_0 ? 16 : dtype == Q6_K ? 32 : 0; }

INLINE void arrange(enum dtype dtype, const float *x, int64_t count, struct arranged *to) {
    for (int64_t run = 0; run < count / RUN; run++, x += RUN) {
        __m128 fours[2][VECTORS];
        UNROLL for (int half = 0; half < 2; half++) {
            EACH_VECTOR(v) fours[half][v] = _mm_loadu_ps(x + 16 * half + 4 * v);
            _MM_TRANSPOSE4_PS(fours[half][0], fours[half][1], fours[half][2], fours[half][3]);
        }
        floats sum = {0};
        EACH_VECTOR(v) {
            floats part = _mm256_set_m128(fours[1][v], fours[0][v]);
            to->runs[run][v] = part * (dtype == FP8 ? FP8_IN_X : 1.f / (1 << 8 * (is_signed(dtype) ? 3 : v)));
            sum += part;
        }
        to->runs[run][VECTORS] = sum * -offset_of(dtype);
        to->sums[run] = sum_lanes(sum);
    }
}

// Codes of four bits keep whatever is above them, since `every_fourth` has to mask them anyway.
INLINE codes codes_of(enum dtype dtype, const uint8_t *block, int run) {
    switch (dtype) {
    case Q8_0: return *(const codes *)(block + 2);
    case Q4_0: return unmasked_nibbles(block + 2);
    case Q5_0: return q5_0_codes(block);
    case Q4_K: return *(const codes *)(block + 16 + run / 2 * RUN) >> run % 2 * 4;
    case Q5_K: return q5_k_codes(block, run);
    case Q6_K: return q6_k_codes(block, run);
    default: return *(const codes *)block;
    }
}

// Byte `v` of each lane, times the power of two that `arrange` makes up for.
INLINE floats every_fourth(enum dtype dtype, codes run, int v) {
    if (dtype == FP8) { // multiplying by 16 moves the exponent into place, and copies the sign above it
        __m256i upper = (__m256i)((words)run << (v < 2 ? 16 : 0));
        __m256i moved = v % 2 ? _mm256_srai_epi32(upper, 4) : _mm256_maddubs_epi16(_mm256_set1_epi16(16), upper);
        return (floats)((words)moved & 0x87f00000);
    }
    if (is_signed(dtype) && v < 3) { // to the top of the lane, for the sake of the sign
        ints order = ((ints){0, 4, 8, 12, 0, 4, 8, 12} + v) << 24 | 0x808080;
        return to_floats((ints)_mm256_shuffle_epi8((__m256i)run, (__m256i)order));
    }
    return to_floats((ints)((words)run & (dtype == Q4_0 || dtype == Q4_K ? 15u : 255u) << 8 * v));
}

INLINE floats scales_of(enum dtype dtype, const struct matrix *m, const struct cursor *c, uint64_t column, int run,
                        const float factors[16]) {
    if (dtype == Q6_K) return _mm256_blend_ps(broadcast(factors[2 * run]), broadcast(factors[2 * run + 1]), 0xf0);
    if (has_factors(dtype)) return broadcast(factors[run]);
    if (dtype == INT8 || dtype == FP8) return broadcast(((const stored_float *)c->scales)[column >> m->block_bits]);
    return broadcast(float16_at(c->block));
}

// It returns whether it met one of FP8's two codes for NaN, which it takes for numbers.
INLINE int dot_streams(enum dtype dtype, const struct product *p, const struct arranged *arranged,
                       const int64_t outputs[STREAMS]) {
    struct cursor at[STREAMS];
    floats sums[STREAMS];
    __m256i largest = {0}; // of twice the codes, which drops their signs
    EACH_STREAM(s) at[s] = cursor_at(dtype, &p->weight, outputs[s], 0), sums[s] = (floats){0};
    const floats *x = arranged->runs[0];
    for (int64_t column = 0; column < p->inputs; column += block_length(dtype)) {
        float factors[STREAMS][16] __attribute__((aligned(64)));
        EACH_STREAM(s) prefetch_after(dtype, at + s), read_factors(dtype, at + s, factors + s);
        UNROLL for (int run = 0; run < block_length(dtype) / RUN; run++, x += VECTORS + 1) {
            codes bytes[STREAMS];
            floats dots[STREAMS];
            EACH_STREAM(s) {
                bytes[s] = codes_of(dtype, at[s].block, run);
                IN_THIS_ORDER(bytes[s]);
                if (dtype == FP8) largest = _mm256_max_epu8(largest, (__m256i)((signed_codes)bytes[s] * 2));
            }
            EACH_VECTOR(v) EACH_STREAM(s) {
                floats products = every_fourth(dtype, bytes[s], v) * x[v];
                if (v) dots[s] += products;
                else if (offset_of(dtype)) dots[s] = x[VECTORS] + products;
                else dots[s] = products;
                IN_THIS_ORDER(dots[s]);
            }
            EACH_STREAM(s) {
                sums[s] += dots[s] * scales_of(dtype, &p->weight, at + s, column, run, factors[s]);
                IN_THIS_ORDER(sums[s]);
            }
        }
        EACH_STREAM(s) {
            if (dtype == Q4_K || dtype == Q5_K)
                sums[s] -= load(factors[s] + 8, FLOAT32) * load(arranged->sums + column / RUN, FLOAT32);
            next_block(dtype, at + s);
        }
    }
    EACH_STREAM(s)
        p->y[outputs[s]] = sum_lanes(sums[s]) * (dtype == FP8 ? FP8_IN_Y : 1) + (p->bias ? p->bias[outputs[s]] : 0);
    return _mm256_movemask_epi8(_mm256_cmpeq_epi8(largest, _mm256_set1_epi8(-2)));
}

INLINE void dot_outputs(enum dtype dtype, const void *job, struct arranged *x, int64_t part, int64_t parts) {
    if (!suits_one_row_avx2(dtype)) return; // so that nothing is compiled for it
    const struct product p = *(const struct product *)job;
    arrange(dtype, p.x, p.inputs, x);
    int64_t first = p.outputs * part / parts, end = p.outputs * (part + 1) / parts;
    int64_t gap = CEILING(end - first, STREAMS), outputs[STREAMS], has_nan = 0;
    for (int64_t output = first; output < first + gap; output++) {
        EACH_STREAM(s) outputs[s] = MIN(output + s * gap, end - 1); // the last may be repeated
        has_nan |= dot_streams(dtype, &p, x, outputs);
    }
    if (has_nan) packed_tiles_work(job, part, parts);
}

void one_row_avx2_work(const void *job, int64_t part, int64_t parts) {
    struct arranged x __attribute__((aligned(64)));
    FOR_PACKED(((const struct product *)job)->weight.dtype, dot_outputs, job, &x, part, parts)
}
#endif
