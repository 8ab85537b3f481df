// A matrix as a file stores it, to be read in place.
#pragma once
#include "vector.h"

#define RUN 32         // packed numbers that are decoded together; a packed row is whole runs
#define BLOCK 256      // numbers in the longest block of any format
#define LOOKAHEAD 1024 // bytes by which prefetching leads reading
#define SOME_ROWS 64   // the most that `some_rows` takes

struct matrix {
    const char *data;
    const void *table; // what its format's decoder says, if anything
    // Only for the packed formats that keep their scales apart.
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

INLINE int is_integer(enum dtype dtype) { return dtype > FP8; }

// Numbers in the shortest part of a row that can be decoded on its own.
INLINE int64_t block_length(enum dtype dtype) {
#define NUMBERS(name, numbers, ...) [FORMAT_##name] = numbers,
    static const int16_t lengths[] = {RUN, RUN, RUN, RUN, RUN, INTEGER_FORMATS(NUMBERS)};
#undef NUMBERS
    return lengths[dtype];
}

// The bytes that `count` numbers of a row take, without scales that are kept apart. It is not for integer formats.
INLINE int64_t bytes_of(enum dtype dtype, uint64_t count) {
    return dtype == FOUR_BITS ? count / 2 : dtype == FP8 ? count : count * size_of(dtype);
}

INLINE int64_t row_bytes(const struct matrix *m) { return m->stride * (is_packed(m->dtype) ? 1 : size_of(m->dtype)); }

// Writes `count` numbers of a row as float32, from a column that starts a block. `to` needs room for whole vectors.
void widen_row(const struct matrix *m, int64_t row, int64_t column, int64_t count, float *to);

// Each computes a range of a product's outputs in float32. `p->outputs` is only the distance between rows of y.
void few_rows(const struct product *p, int64_t first, int64_t end);
void some_rows(const struct product *p, int64_t first, int64_t end);
void packed_rows(const struct product *p, int64_t first, int64_t end);
void packed_tiles(const struct product *p, int64_t first, int64_t end);

// Computes a draft's whole product if it suits this kernel, and says whether it did.
int rough_rows(const struct product *p, int threads);

// Gives `tile` its number of rows, up to four, as a constant, so that the compiler keeps the sums in registers.
#define FOR_ROWS(count, tile, ...)                                                                         \
    switch (count) {                                                                                       \
    case 1: tile(1, __VA_ARGS__); break;                                                                   \
    case 2: tile(2, __VA_ARGS__); break;                                                                   \
    case 3: tile(3, __VA_ARGS__); break;                                                                   \
    default: tile(4, __VA_ARGS__);                                                                         \
    }

// Gives `function` the dtype as a constant, so that each is compiled on its own.
#define FOR_PLAIN(dtype, function, ...)                                                                    \
    switch (dtype) {                                                                                       \
    case FLOAT32: function(FLOAT32, __VA_ARGS__); break;                                                   \
    case FLOAT16: function(FLOAT16, __VA_ARGS__); break;                                                   \
    default: function(BFLOAT16, __VA_ARGS__);                                                              \
    }
