// A matrix as a file stores it, to be read in place.
#pragma once
#include "vector.h"

#define RUN 32            // packed numbers that are decoded together; a packed row is whole runs
#define LONGEST_BLOCK 256 // numbers in a block of GGUF's K types
#define LOOKAHEAD 1024    // bytes by which prefetching leads reading

struct matrix {
    const char *data;
    // Only for the packed formats that keep their scales apart. See `decode` in packed.h.
    const void *table; // 16 floats, or for INT4 a byte beside each scale: its zero point
    const char *scales;
    int64_t block_bits, block_rows, scales_stride;
    int64_t stride; // from one row to the next: in elements, or in bytes if the matrix is packed
    int64_t dtype;
};

// y = x W + bias
struct product {
    const float *x; // [rows, inputs]
    struct matrix weight;
    const float *bias; // [outputs], or null
    float *y;          // [rows, outputs]
    int64_t rows, inputs, outputs;
    int64_t inputs_first; // whether W is stored as [inputs, outputs]
};

INLINE int is_packed(enum dtype dtype) { return dtype > BFLOAT16; }

// Numbers in the shortest part of a row that can be decoded on its own.
INLINE int64_t block_length(enum dtype dtype) { return dtype >= Q4_K ? LONGEST_BLOCK : RUN; }

// The bytes that `count` numbers of a row take, without scales that are kept apart.
INLINE int64_t bytes_of(enum dtype dtype, uint64_t count) {
    static const uint8_t in_a_block[] = {
        [FLOAT32] = 128, [FLOAT16] = 64, [BFLOAT16] = 64, [FOUR_BITS] = 16, [MXFP4] = 16, [INT4] = 16, [INT8] = 32,
        [FP8] = 32, [Q8_0] = 34, [Q4_0] = 18, [Q5_0] = 22, [GGUF_MXFP4] = 17, [Q4_K] = 144, [Q5_K] = 176,
        [Q6_K] = 210,
    };
    return count * in_a_block[dtype] / block_length(dtype);
}

INLINE int64_t row_bytes(const struct matrix *m) { return m->stride * (is_packed(m->dtype) ? 1 : size_of(m->dtype)); }

// Writes `count` numbers of a row as float32, from a column that starts a block. `to` needs room for whole vectors.
void widen_row(const struct matrix *m, int64_t row, int64_t column, int64_t count, float *to);

// Gives `tile` its number of rows, up to four, as a constant, so that the compiler keeps the sums in registers.
#define FOR_ROWS(count, tile, ...)                                                                         \
    switch (count) {                                                                                       \
    case 1: tile(1, __VA_ARGS__); break;                                                                   \
    case 2: tile(2, __VA_ARGS__); break;                                                                   \
    case 3: tile(3, __VA_ARGS__); break;                                                                   \
    default: tile(4, __VA_ARGS__);                                                                         \
    }

// These give `function` the dtype as a constant, so that each is compiled on its own.
#define FOR_PLAIN(dtype, function, ...)                                                                    \
    switch (dtype) {                                                                                       \
    case FLOAT32: function(FLOAT32, __VA_ARGS__); break;                                                   \
    case FLOAT16: function(FLOAT16, __VA_ARGS__); break;                                                   \
    default: function(BFLOAT16, __VA_ARGS__);                                                              \
    }

#define FOR_PACKED(dtype, function, ...)                                                                   \
    switch (dtype) {                                                                                       \
    case FOUR_BITS: function(FOUR_BITS, __VA_ARGS__); break;                                               \
    case MXFP4: function(MXFP4, __VA_ARGS__); break;                                                       \
    case INT4: function(INT4, __VA_ARGS__); break;                                                         \
    case INT8: function(INT8, __VA_ARGS__); break;                                                         \
    case FP8: function(FP8, __VA_ARGS__); break;                                                           \
    case Q8_0: function(Q8_0, __VA_ARGS__); break;                                                         \
    case Q4_0: function(Q4_0, __VA_ARGS__); break;                                                         \
    case Q5_0: function(Q5_0, __VA_ARGS__); break;                                                         \
    case GGUF_MXFP4: function(GGUF_MXFP4, __VA_ARGS__); break;                                             \
    case Q4_K: function(Q4_K, __VA_ARGS__); break;                                                         \
    case Q5_K: function(Q5_K, __VA_ARGS__); break;                                                         \
    default: function(Q6_K, __VA_ARGS__);                                                                  \
    }
