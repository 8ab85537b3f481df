// The formats whose numbers are small integers times scales. Each is a line here and a function `decode_NAME`.
#pragma once

// The name, the numbers and the bytes of a block, the numbers that share a scale, and whether they have an offset too.
// The first five keep their scales apart from their codes, and the others are GGUF's.
#define INTEGER_FORMATS(FORMAT)       \
    FORMAT(int4, 32, 16, 32, 0)       \
    FORMAT(int8, 32, 32, 32, 0)       \
    FORMAT(mxfp4, 32, 16, 32, 0)      \
    FORMAT(nvfp4, 32, 16, 16, 0)      \
    FORMAT(draft, 32, 16, 32, 0)      \
    FORMAT(Q4_0, 32, 18, 32, 0)       \
    FORMAT(Q4_1, 32, 20, 32, 1)       \
    FORMAT(Q5_0, 32, 22, 32, 0)       \
    FORMAT(Q5_1, 32, 24, 32, 1)       \
    FORMAT(Q8_0, 32, 34, 32, 0)       \
    FORMAT(MXFP4, 32, 17, 32, 0)      \
    FORMAT(NVFP4, 64, 36, 16, 0)      \
    FORMAT(Q2_K, 256, 84, 16, 1)      \
    FORMAT(Q3_K, 256, 110, 16, 0)     \
    FORMAT(Q4_K, 256, 144, 32, 1)     \
    FORMAT(Q5_K, 256, 176, 32, 1)     \
    FORMAT(Q6_K, 256, 210, 16, 0)     \
    FORMAT(IQ4_NL, 32, 18, 32, 0)     \
    FORMAT(IQ4_XS, 256, 136, 32, 0)   \
    FORMAT(IQ1_S, 256, 50, 32, 1)     \
    FORMAT(IQ1_M, 256, 56, 16, 0)     \
    FORMAT(IQ2_XXS, 256, 66, 32, 0)   \
    FORMAT(IQ2_XS, 256, 74, 16, 0)    \
    FORMAT(IQ2_S, 256, 82, 16, 0)     \
    FORMAT(IQ3_XXS, 256, 98, 32, 0)   \
    FORMAT(IQ3_S, 256, 110, 32, 0)
