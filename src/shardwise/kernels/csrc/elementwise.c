// Small elementwise operations on strided float32 tensors. Each result is rounded once, so it equals torch's exactly.
#include "vector.h"

enum operation { COPY, NEGATE, ADD, SUBTRACT, MULTIPLY };

// Strides are in elements, and 0 where an input is broadcast.
struct dimension {
    int64_t size, y, a, b;
};

#define APPLY(operation, a, b)                                                                             \
    switch (operation) {                                                                                   \
    case COPY: break;                                                                                      \
    case NEGATE: a = -a; break;                                                                            \
    case ADD: a += b; break;                                                                               \
    case SUBTRACT: a -= b; break;                                                                          \
    case MULTIPLY: a *= b;                                                                                 \
    }

INLINE floats run_of(const stored_float *from, int64_t stride) { return stride ? load(from, FLOAT32) : broadcast(*from); }

static void along_last(enum operation operation, stored_float *y, const stored_float *a, const stored_float *b,
                       struct dimension d) {
    int64_t i = 0;
    for (; d.y == 1 && d.a <= 1 && d.b <= 1 && i + LANES <= d.size; i += LANES) {
        floats left = run_of(a + i * d.a, d.a), right = run_of(b + i * d.b, d.b);
        APPLY(operation, left, right)
        *(floats *)(y + i) = left;
    }
    for (; i < d.size; i++) {
        float left = a[i * d.a], right = b[i * d.b];
        APPLY(operation, left, right)
        y[i * d.y] = left;
    }
}

// y = operation(a, b), over `rank` dimensions, which is at least one. y may be a itself.
void elementwise(stored_float *y, const stored_float *a, const stored_float *b, const struct dimension *dimensions,
                 int64_t rank, int64_t operation) {
    const struct dimension d = *dimensions;
    if (rank == 1) return along_last(operation, y, a, b, d);
    for (int64_t i = 0; i < d.size; i++)
        elementwise(y + i * d.y, a + i * d.a, b + i * d.b, dimensions + 1, rank - 1, operation);
}
