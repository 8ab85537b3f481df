// Converts a matrix to float32, for products of so many rows that a BLAS library is the better choice.
#include "matrix.h"

struct widening {
    struct matrix from; // contiguous, with a total size that is a multiple of RUN
    float *to;
    int64_t runs;
};

static void widen_work(const void *job, int64_t part, int64_t parts) {
    const struct widening w = *(const struct widening *)job;
    int64_t first = w.runs * part / parts * RUN, end = w.runs * (part + 1) / parts * RUN;
    FOR_DTYPE(w.from.dtype, widen_run, &w.from, first, end - first, w.to + first)
}

void widen(const struct matrix *from, float *to, int64_t count, int64_t threads) {
    struct widening w = {*from, to, count / RUN};
    run_in_parallel(widen_work, &w, threads);
}
