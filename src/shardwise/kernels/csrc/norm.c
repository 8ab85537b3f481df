// Layer norm, or RMS norm if `centred` is 0. The row length must be a multiple of LANES.
#include <math.h>

#include "vector.h"

struct norm {
    const float *x, *weight, *bias; // bias may be null
    float *y;
    int64_t rows, width, centred;
    float epsilon;
};

static void norm_work(const void *job, int64_t part, int64_t parts) {
    const struct norm n = *(const struct norm *)job;
    for (int64_t row = n.rows * part / parts; row < n.rows * (part + 1) / parts; row++) {
        const float *x = n.x + row * n.width;
        floats sums = {0}, squares = {0};
        for (int64_t i = 0; n.centred && i < n.width; i += LANES) sums += load(x + i, FLOAT32);
        float mean = sum_lanes(sums) / n.width;
        for (int64_t i = 0; i < n.width; i += LANES) {
            floats apart = load(x + i, FLOAT32) - mean;
            squares += apart * apart;
        }
        float scale = 1 / sqrtf(sum_lanes(squares) / n.width + n.epsilon);
        for (int64_t i = 0; i < n.width; i += LANES) {
            floats scaled = (load(x + i, FLOAT32) - mean) * scale * load(n.weight + i, FLOAT32);
            if (n.bias) scaled += load(n.bias + i, FLOAT32);
            *(floats *)(n.y + row * n.width + i) = scaled;
        }
    }
}

void norm(const float *x, const float *weight, const float *bias, float *y, int64_t rows, int64_t width,
          int64_t centred, int64_t threads, float epsilon) {
    struct norm n = {x, weight, bias, y, rows, width, centred, epsilon};
    if (rows < 32) norm_work(&n, 0, 1); // waking the threads would take longer
    else run_in_parallel(norm_work, &n, threads);
}
