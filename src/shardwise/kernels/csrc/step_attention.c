// Attention for one new token in each row. Rows share stored keys and values: a table gives, for each
// row and position, the slot to read, so beams need no copy of their history.
#include <math.h>

#include "vector.h"

#define SPAN 64 // positions scored between two updates of the running softmax

struct attention {
    const float *query;         // [rows, heads, size], with the strides below
    const float *keys, *values; // [pools, key_heads, capacity, size]
    const int64_t *pools;       // [rows]
    const int64_t *slots;       // [rows, length]; negative for padding, which is at either end
    const float *bias;          // [rows, heads, length] with the strides below, or null
    const float *sinks;         // [heads], or null: a score in each softmax that has no value
    float *out;                 // [rows, heads, size]
    int64_t rows, heads, key_heads, size, capacity, length;
    int64_t query_row_stride, query_head_stride, bias_row_stride, bias_head_stride;
    float scale, softcap; // a soft cap of 0 is none
};

// The query's dot products with four keys at once, so that the four sums run independently.
INLINE void dots(const float *query, const float *keys[4], int64_t size, float *out) {
    floats sums[4] = {0};
    int64_t i = 0;
    for (; i + LANES <= size; i += LANES)
        UNROLL for (int c = 0; c < 4; c++) sums[c] += load(query + i, FLOAT32) * load(keys[c] + i, FLOAT32);
    UNROLL for (int c = 0; c < 4; c++) out[c] = sum_lanes(sums[c]);
    for (; i < size; i++) UNROLL for (int c = 0; c < 4; c++) out[c] += query[i] * keys[c][i];
}

INLINE void fetch(const float *from, int64_t size) {
    for (int64_t i = 0; i < size; i += 16) __builtin_prefetch(from + i, 0, 2);
}

// out = out * keep + sum of weights[j] * values[slots[j]], for `width` vectors of a head.
INLINE void mix(int width, float *out, float keep, const float *weights, const float *values,
                const int64_t *slots, int64_t count, int64_t size) {
    floats sums[8];
    UNROLL for (int c = 0; c < width; c++) sums[c] = load(out + c * LANES, FLOAT32) * keep;
    for (int64_t j = 0; j < count; j++)
        UNROLL for (int c = 0; c < width; c++)
            sums[c] += weights[j] * load(values + slots[j] * size + c * LANES, FLOAT32);
    UNROLL for (int c = 0; c < width; c++) *(floats *)(out + c * LANES) = sums[c];
}

static void attend(const struct attention *a, int64_t row, int64_t head) {
    int64_t size = a->size;
    int64_t pool = (a->pools[row] * a->key_heads + head / (a->heads / a->key_heads)) * a->capacity * size;
    const float *query = a->query + row * a->query_row_stride + head * a->query_head_stride;
    const float *keys = a->keys + pool, *values = a->values + pool;
    const float *bias = a->bias ? a->bias + row * a->bias_row_stride + head * a->bias_head_stride : NULL;
    float *out = a->out + (row * a->heads + head) * size;
    int first_of_pool = row == 0 || a->pools[row - 1] != a->pools[row]; // later rows find the data in the CPU's cache
    float highest = a->sinks ? a->sinks[head] : -0x1p127f, total = a->sinks ? 1 : 0;
    memset(out, 0, size * sizeof(float));

    const int64_t *history = a->slots + row * a->length;
    int64_t first = 0, end = a->length;
    while (first < end && history[first] < 0) first++;
    while (first < end && history[end - 1] < 0) end--;
    for (int64_t start = first; start < end; start += SPAN) {
        const int64_t *slots = history + start;
        int64_t count = MIN(SPAN, end - start);
        float weights[SPAN], before = highest;
        for (int64_t j = 0; j < count; j += 4) {
            const float *four[4];
            UNROLL for (int c = 0; c < 4; c++) {
                int64_t at = slots[MIN(j + c, count - 1)] * size;
                four[c] = keys + at;
                if (first_of_pool) fetch(values + at, size), fetch(keys + at + 16 * size, size);
            }
            dots(query, four, size, weights + j);
        }
        float scale = a->softcap ? a->softcap : a->scale;
        if (a->softcap)
            for (int64_t j = 0; j < count; j++) weights[j] = tanhf(weights[j] * a->scale / a->softcap);
        for (int64_t j = 0; j < count; j++) {
            weights[j] = weights[j] * scale + (bias ? bias[start + j] : 0);
            highest = weights[j] > highest ? weights[j] : highest;
        }
        for (int64_t j = count; j < SPAN; j++) weights[j] = -INFINITY;
        floats totals = {0};
        for (int64_t j = 0; j < SPAN; j += LANES)
            totals += *(floats *)(weights + j) = exp_negative(load(weights + j, FLOAT32) - highest);
        float keep = expf(before - highest);
        total = total * keep + sum_lanes(totals);

        int64_t i = 0;
        for (; i + 8 * LANES <= size; i += 8 * LANES) mix(8, out + i, keep, weights, values + i, slots, count, size);
        for (; i + 4 * LANES <= size; i += 4 * LANES) mix(4, out + i, keep, weights, values + i, slots, count, size);
        for (; i + LANES <= size; i += LANES) mix(1, out + i, keep, weights, values + i, slots, count, size);
        for (; i < size; i++) {
            out[i] *= keep;
            for (int64_t j = 0; j < count; j++) out[i] += weights[j] * values[slots[j] * size + i];
        }
    }
    for (int64_t i = 0; i < size; i++) out[i] /= total;
}

// Rows vary fastest, so that beams find their shared history in the core's cache.
static void attention_work(const void *job, int64_t part, int64_t parts) {
    const struct attention *a = job;
    int64_t tasks = a->rows * a->heads;
    for (int64_t task = tasks * part / parts; task < tasks * (part + 1) / parts; task++)
        attend(a, task % a->rows, task / a->rows);
}

void step_attention(const float *query, const float *keys, const float *values, const int64_t *pools,
                    const int64_t *slots, const float *bias, const float *sinks, float *out, int64_t rows,
                    int64_t heads, int64_t key_heads, int64_t size, int64_t capacity, int64_t length,
                    int64_t query_row_stride, int64_t query_head_stride, int64_t bias_row_stride,
                    int64_t bias_head_stride, int64_t threads, float scale, float softcap) {
    struct attention a = {query, keys, values, pools, slots, bias, sinks, out, rows, heads, key_heads, size, capacity,
                          length, query_row_stride, query_head_stride, bias_row_stride, bias_head_stride, scale,
                          softcap};
    run_in_parallel(attention_work, &a, threads);
}
