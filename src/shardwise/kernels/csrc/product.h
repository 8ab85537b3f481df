// Products with a matrix of any format that is stored as [outputs, inputs], for kernels that share out the work
// themselves. These functions run on the calling thread.
#pragma once
#include "matrix.h"

#define BAND 48  // outputs that are computed together; a range that is a multiple of it wastes nothing
#define SLAB 256 // rows that a decoded band is used for

// Enough for any format and build. kernels/linear.py has the same formula.
INLINE int64_t prepared_bytes(int64_t rows, int64_t inputs) {
    return (rows < 4 ? rows : CEILING(rows, 16) * 16) * CEILING(inputs, BLOCK) * BLOCK * (int64_t)sizeof(float);
}

// Two matrices can share prepared rows if this is the same for both.
INLINE int rounds_inputs(const struct matrix *m) { return is_integer(m->dtype); }

// Rounds or copies the rows `x + (chosen ? chosen[i] : i) * stride`, in a layout that depends on their number.
void prepare_rows(const struct matrix *m, const float *x, int64_t stride, const int64_t *chosen, int64_t rows,
                  int64_t inputs, void *prepared);

// Sets `y[row * stride + output]` for each output from `first` up to `end`. The bias may be null.
void multiply_rows(const struct matrix *m, const void *prepared, int64_t rows, int64_t inputs, int64_t first,
                   int64_t end, const float *bias, float *y, int64_t stride);
