// Lets a processor with AVX2 run the kernels' 512-bit code. `make check-kernels` includes it ahead of each source.
#define EMULATED_AVX512
#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe lacks these. Each does for both halves what AVX2's instruction of that name does.
#define JOINED(type, low, high) (((union { __typeof__(low) halves[2]; type whole; }){{low, high}}).whole)
#define BY_HALVES(type, convert, v) \
    JOINED(type, convert(_mm256_castsi256_si128(v)), convert(_mm256_extracti128_si256(v, 1)))

#undef _mm512_cvtph_ps
#undef _mm512_cvtepu16_epi32
#undef _mm512_reduce_add_ps
#define _mm512_cvtph_ps(v) BY_HALVES(simde__m512, _mm256_cvtph_ps, v)
#define _mm512_cvtepu16_epi32(v) BY_HALVES(simde__m512i, _mm256_cvtepu16_epi32, v)
#define _mm512_reduce_add_ps emulated_sum

static inline float emulated_sum(simde__m512 all) {
    for (int half = 8; half; half /= 2)
        for (int i = 0; i < half; i++) all[i] += all[i + half];
    return all[0];
}

// SIMDe 0.7.4 gives this alias the arguments of another instruction.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
