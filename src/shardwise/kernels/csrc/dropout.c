// Dropout whose mask is a hash of a seed and each element's index. Backward recomputes the mask, so none is stored.
#include "vector.h"

struct dropout {
    const float *x;
    float *y;
    int64_t count;
    uint32_t seed, threshold; // a number is dropped if its hash, of 24 bits, is below the threshold
    float scale;
};

INLINE floats masked(const struct dropout *d, floats x, int64_t first) {
    words hash;
    UNROLL for (int lane = 0; lane < LANES; lane++) hash[lane] = lane;
    hash = (hash + (uint32_t)first) * 0x9e3779b1 + d->seed;
    hash = (hash ^ hash >> 16) * 0x85ebca6b; // MurmurHash3's constants
    hash = (hash ^ hash >> 13) * 0xc2b2ae35;
    return x * choose((ints)(hash >> 8) < (int32_t)d->threshold, (floats){0}, broadcast(d->scale));
}

static void dropout_work(const void *job, int64_t part, int64_t parts) {
    const struct dropout d = *(const struct dropout *)job;
    int64_t i = d.count * part / parts, end = d.count * (part + 1) / parts;
    for (; i + LANES <= end; i += LANES) *(floats *)(d.y + i) = masked(&d, load(d.x + i, FLOAT32), i);
    floats rest = masked(&d, load_part(d.x + i, FLOAT32, end - i), i);
    memcpy(d.y + i, &rest, (end - i) * sizeof(float));
}

void dropout(const float *x, float *y, int64_t count, int64_t seed, int64_t threshold, int64_t threads, float scale) {
    struct dropout d = {x, y, count, seed, threshold, scale};
    run_in_parallel(dropout_work, &d, threads);
}
