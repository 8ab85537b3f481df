// Products with the integer formats. Each run of an input row is rounded to 16 bits, with a scale of its own, and the
// weights are exact. The rounding is the same for any number of rows, so other rows do not change a row's result.
#pragma once
#include "codes.h"

// A block of a row of weights. A run's 32 products, each below 2^8 * 2^15, cannot overflow an int32.
struct decoded {
    struct run runs[RUNS];
    struct factors factors;
};

// A block of a row of inputs. Formats have groups of 32 or of 16, so it has a scale and a sum for each of both.
struct rounded {
    struct run runs[RUNS];
    float scales[3 * RUNS], sums[3 * RUNS];
};

// Where the scales and the sums for groups of this size begin.
INLINE int first_for(int group) { return group == RUN ? 0 : RUNS; }

// Fewer rows than this are prepared one after another, and are multiplied one by one.
#define PANEL_ROWS 4

// Others are prepared as panels, block by block. Each word of a `struct rounded` is then a vector with a lane for each
// row, so that a product needs no sum across lanes.
struct panel {
    ints pairs[BLOCK / 2];
    floats scales[3 * RUNS], sums[3 * RUNS];
};

// Rows that would leave half the lanes empty take two each, for two consecutive pairs.
INLINE int lanes_of_a_row(int64_t rows) { return rows * 2 <= LANES ? 2 : 1; }

// What is compiled for each format.
struct integer_format {
    int group, has_offsets;
    // Decodes `count` rows' blocks at a column. The last of a row may have fewer runs, and the others' factors are 0.
    void (*decode)(const struct matrix *m, int64_t row, int64_t count, int64_t column, int runs, struct decoded *to);
    void (*one_row)(const struct product *p, int64_t first, int64_t end);
};
#pragma GCC visibility push(hidden)
extern const struct integer_format integer_formats[];

// Does one of `parts` shares of `prepare_rows`.
void round_rows(const float *x, int64_t stride, const int64_t *chosen, int64_t rows, int64_t inputs, void *prepared,
                int64_t part, int64_t parts);

// Computes a range of outputs for rows in panels. `p->x` is what `round_rows` prepared, as it is for `one_row`.
void panel_rows(const struct product *p, int64_t first, int64_t end);
#pragma GCC visibility pop
