// The log of each row's summed exponentials, without the temporary rows that torch makes.
#include <math.h>

#include "vector.h"

struct rows {
    const float *x;
    float *y;
    int64_t count, length;
};

// The last vector overlaps the one before, so rows must be at least one vector long.
static float of_row(const float *x, int64_t length) {
    floats last = load(x + length - LANES, FLOAT32), most = last, sums = {0};
    for (int64_t i = 0; i + LANES <= length; i += LANES) {
        floats next = load(x + i, FLOAT32);
        most = choose(next > most, next, most);
    }
    float highest = -0x1p127f;
    for (int lane = 0; lane < LANES; lane++) highest = most[lane] > highest ? most[lane] : highest;
    double total = 0;
    for (int64_t i = 0; i + LANES <= length; i += LANES) {
        sums += exp_negative(load(x + i, FLOAT32) - highest);
        if (i % (32 * LANES) == 0) total += sum_lanes(sums), sums = (floats){0}; // or small terms would be lost
    }
    floats rest = exp_negative(last - highest);
    for (int lane = LANES - length % LANES; lane < LANES; lane++) total += rest[lane];
    return highest + log(total + sum_lanes(sums));
}

static void rows_work(const void *job, int64_t part, int64_t parts) {
    const struct rows *r = job;
    for (int64_t row = part; row < r->count; row += parts) r->y[row] = of_row(r->x + row * r->length, r->length);
}

void log_sum_exp(const float *x, float *y, int64_t count, int64_t length, int64_t threads) {
    struct rows r = {x, y, count, length};
    run_in_parallel(rows_work, &r, threads);
}
