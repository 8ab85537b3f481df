// GELU in its tanh form, which is x * sigmoid(u) with u a cubic in x, and its gradient.
#include "vector.h"

#define LINEAR 1.5957691216f // 2 sqrt(2 / pi)
#define CUBIC (LINEAR * 0.044715f)

struct gelu {
    const float *x, *grad; // if `grad` is given, y is grad times GELU's derivative at x
    float *y;
    int64_t count;
};

INLINE floats apply(const struct gelu *g, floats x, floats grad) {
    floats u = x * (LINEAR + CUBIC * x * x);
    floats e = exp_negative(choose(u < 0.f, u, -u));
    floats high = 1.f / (1.f + e), low = e * high, gate = choose(u < 0.f, low, high);
    return g->grad ? grad * (gate + x * high * low * (LINEAR + 3 * CUBIC * x * x)) : x * gate;
}

static void gelu_work(const void *job, int64_t part, int64_t parts) {
    const struct gelu g = *(const struct gelu *)job;
    const float *grad = g.grad ? g.grad : g.x;
    int64_t i = g.count * part / parts, end = g.count * (part + 1) / parts;
    for (; i + LANES <= end; i += LANES)
        *(floats *)(g.y + i) = apply(&g, load(g.x + i, FLOAT32), load(grad + i, FLOAT32));
    floats rest = apply(&g, load_part(g.x + i, FLOAT32, end - i), load_part(grad + i, FLOAT32, end - i));
    memcpy(g.y + i, &rest, (end - i) * sizeof(float));
}

void gelu(const float *x, const float *grad, float *y, int64_t count, int64_t threads) {
    struct gelu g = {x, grad, y, count};
    run_in_parallel(gelu_work, &g, threads);
}
