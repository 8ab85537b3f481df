// What the kernels share: a vector of floats as wide as the build's instruction set, and torch's threads.
#pragma once
#include <stdint.h>
#include <string.h>
#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "formats.h"

#if defined(__AVX512F__) || defined(EMULATED_AVX512)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#if defined(__clang__) // given a count, it unrolls before inlining has made a loop's length a constant
#define UNROLL _Pragma("clang loop unroll(full)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define CEILING(a, b) (((a) + (b) - 1) / (b))

// Makes the compiler store a value. Widening or broadcasting from memory saves a shuffle for each vector.
#define THROUGH_MEMORY(value) __asm__("" : "+m"(value))

// Makes the compiler compute a vector here. Otherwise it reorders long sums, and runs out of registers.
#if defined(__AVX2__) && !defined(EMULATED_AVX512)
#define IN_THIS_ORDER(value) __asm__ volatile("" : "+v"(value))
#else
#define IN_THIS_ORDER(value)
#endif

// Weights are read where a file has them, so nothing here assumes alignment.
typedef float stored_float __attribute__((aligned(1), may_alias));
typedef float floats __attribute__((vector_size(LANES * 4), aligned(1), may_alias));
typedef int32_t ints __attribute__((vector_size(LANES * 4), aligned(1), may_alias));
typedef uint32_t words __attribute__((vector_size(LANES * 4), aligned(1), may_alias));
typedef uint16_t halves __attribute__((vector_size(LANES * 2), aligned(1), may_alias));

// Plain numbers, the packed formats that decode to floats, and the integer formats.
#define ENUMERATOR(name, ...) FORMAT_##name,
enum dtype { FLOAT32, FLOAT16, BFLOAT16, FOUR_BITS, FP8, INTEGER_FORMATS(ENUMERATOR) };

INLINE int64_t size_of(enum dtype dtype) { return dtype == FLOAT32 ? 4 : 2; }

INLINE floats broadcast(float value) { return value - (floats){0}; }

INLINE floats choose(ints condition, floats yes, floats no) {
    return (floats)((condition & (ints)yes) | (~condition & (ints)no));
}

// LANES stored numbers, widened to float32.
INLINE floats load(const void *from, enum dtype dtype) {
    if (dtype == FLOAT32) return *(const floats *)from;
#if LANES == 16
    __m256i raw = _mm256_loadu_si256(from);
    if (dtype == FLOAT16) return (floats)_mm512_cvtph_ps(raw);
    return (floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(raw), 16);
#elif LANES == 8
    __m128i raw = _mm_loadu_si128(from);
    if (dtype == FLOAT16) return (floats)_mm256_cvtph_ps(raw);
    return (floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(raw), 16);
#else
    words raw = __builtin_convertvector(*(const halves *)from, words);
    if (dtype == BFLOAT16) return (floats)(raw << 16);
    // Line the fields up with float32's. Multiplying corrects the exponent's bias, for subnormals too.
    words magnitude = (words)((floats)((raw & 0x7fff) << 13) * 0x1p112f);
    words not_finite = (words)((raw & 0x7c00) == 0x7c00) & 0x7f800000;
    return (floats)(magnitude | not_finite | (raw & 0x8000) << 16);
#endif
}

// Fewer than LANES numbers, then zeros. It reads nothing past them: a mapping may end there.
INLINE floats load_part(const void *from, enum dtype dtype, int64_t count) {
    floats padded = {0};
    memcpy(&padded, from, count * size_of(dtype));
    return load(&padded, dtype);
}

INLINE float sum_lanes(floats all) {
#if LANES == 16
    return _mm512_reduce_add_ps((__m512)all);
#elif LANES == 8
    __m128 four = _mm256_castps256_ps128((__m256)all) + _mm256_extractf128_ps((__m256)all, 1);
    return (four[0] + four[2]) + (four[1] + four[3]);
#else
    return (all[0] + all[2]) + (all[1] + all[3]);
#endif
}

// Each lane holds two int16. This gives the sum of their two products.
INLINE ints pair_products(ints a, ints b) {
#if LANES == 16
    return (ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif LANES == 8
    return (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__SSE2__)
    return (ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#elif defined(__aarch64__)
    int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
    return (ints)vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
#else
    return ((ints)((words)a << 16) >> 16) * ((ints)((words)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

// Most processors with AVX-512 have VNNI, which adds them to a sum in the same instruction.
INLINE int has_fused_pair_products(void) {
#if defined(__AVX512F__)
    return __builtin_cpu_supports("avx512vnni");
#else
    return 0;
#endif
}

INLINE ints add_pair_products(int fused, ints sum, ints a, ints b) {
#if defined(__AVX512F__)
    if (fused) {
        __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
#endif
    return sum + pair_products(a, b);
}

// e^x for x <= 0, to float32's precision. It is 0 where e^x would be subnormal.
INLINE floats exp_negative(floats x) {
    // x = n ln 2 + r. Adding 1.5 * 2^23 rounds n to an integer and leaves it in the low bits.
    floats shifted = x * 1.44269504f + 0x1.8p23f;
    floats n = shifted - 0x1.8p23f;
    floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
    floats series = broadcast(1.f);
    UNROLL for (int term = 7; term > 0; term--) series = series * (r * (1.f / term)) + 1.f;
    floats two_to_n = (floats)(((words)shifted + 127) << 23);
    return choose(x < -87.f, (floats){0}, series * two_to_n);
}

// Calls `work` once on each of torch's threads, which does its own part of the job.
typedef void (*work_function)(const void *job, int64_t part, int64_t parts);
void run_in_parallel(work_function work, const void *job, int threads);
