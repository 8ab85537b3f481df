// Attention for one new token in each row. A table lists the slots that hold each row's history, in tiles, so rows
// share stored keys and values, and a row costs only its own length.
//
// Each tile's softmax is computed alone and a row's tiles are then joined, so that threads share even a single row,
// and a row's result does not depend on the others or on the number of threads.
#include <math.h>

#include "vector.h"

#define TILE 64     // as in kernels/slot_lookup.py
#define EMPTY 0     // the slot that pads a row's last tile
#define TOGETHER 3  // queries that share one reading of a tile's values
#define LINE 64     // bytes
#define CODES 3     // the dtype of an 8-bit cache, as in kernels/step_attention.py
#define GROUP 16    // its numbers that share a scale, as in kernels/int8_cache.py

struct attention {
    const float *query;     // [rows, heads, key_size], with the strides below
    const char *stored;     // [slots, key_heads, width]: each key begins its row, and each value ends it
    const int64_t *bounds;  // [rows + 1]: where each row's tiles begin
    const int64_t *slots;   // [tiles, TILE]
    const float *bias;      // [tiles, bias_heads, TILE], for one head or for all; or null
    const float *sinks;     // [heads], or null: a score in each softmax that has no value
    float *parts;           // [tiles, heads, value_size + 2]: a weighted sum, the highest score and the weights' total
    float *out;             // [rows, heads, value_size]
    int64_t rows, heads, key_heads, width, key_size, value_size, dtype;
    int64_t query_row_stride, query_head_stride, bias_heads;
    float scale, softcap; // a soft cap of 0 is none
};

// The `k`th tile of some consecutive rows, which all have the same slots there, for one key head.
struct task {
    int64_t row, rows, k, key_head;
};

// A tile's slots are scattered, so the CPU cannot guess them. Asking during all the arithmetic keeps memory busy.
INLINE void fetch(const char *from, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += LINE) __builtin_prefetch(from + i, 0, 3);
}

INLINE floats load_codes(const char *from) {
#if LANES == 8
    return (floats)_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from)));
#elif defined(__AVX512F__)
    return (floats)_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from)));
#else
    floats numbers;
    UNROLL for (int c = 0; c < LANES; c++) numbers[c] = (int8_t)from[c];
    return numbers;
#endif
}

INLINE void sum_eight(const floats sums[8], float *out) {
#if LANES >= 8
    __m256 eight[8];
    UNROLL for (int c = 0; c < 8; c++) {
        __m256 parts[LANES / 8];
        memcpy(parts, &sums[c], sizeof parts);
        eight[c] = parts[0];
        if (LANES == 16) eight[c] += parts[LANES / 16];
    }
    __m256 low = _mm256_hadd_ps(_mm256_hadd_ps(eight[0], eight[1]), _mm256_hadd_ps(eight[2], eight[3]));
    __m256 high = _mm256_hadd_ps(_mm256_hadd_ps(eight[4], eight[5]), _mm256_hadd_ps(eight[6], eight[7]));
    _mm256_storeu_ps(out, _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31));
#else
    UNROLL for (int c = 0; c < 8; c++) out[c] = sum_lanes(sums[c]);
#endif
}

// The query's dot products with eight keys.
INLINE void dots(enum dtype dtype, const float *query, const char *const *keys, int64_t size, float *out) {
    floats sums[8] = {0};
    int64_t i = 0;
    for (; i + LANES <= size; i += LANES) {
        floats q = load(query + i, FLOAT32);
        UNROLL for (int c = 0; c < 8; c++) sums[c] += q * load(keys[c] + i * size_of(dtype), dtype);
    }
    sum_eight(sums, out);
    if (i < size)
        for (int c = 0; c < 8; c++)
            out[c] += sum_lanes(load_part(query + i, FLOAT32, size - i) *
                                load_part(keys[c] + i * size_of(dtype), dtype, size - i));
}

// Turns a head's products into weights, and stores the highest score and the weights' total after its sum.
INLINE void weigh(const struct attention *a, float *weights, int64_t count, const float *bias, float *summary) {
    if (a->softcap)
        for (int64_t j = 0; j < count; j++) weights[j] = tanhf(weights[j] * a->scale / a->softcap);
    floats most = broadcast(-0x1p127f), totals = {0};
    ints places;
    UNROLL for (int c = 0; c < LANES; c++) places[c] = c;
    for (int j = 0; j < count; j += LANES) {
        floats scores = load(weights + j, FLOAT32) * (a->softcap ? a->softcap : a->scale);
        if (bias) scores += load(bias + j, FLOAT32);
        scores = *(floats *)(weights + j) = choose(places + j < (int)count, scores, broadcast(-INFINITY));
        most = choose(scores > most, scores, most);
    }
    float highest = most[0];
    UNROLL for (int c = 1; c < LANES; c++) highest = most[c] > highest ? most[c] : highest;
    for (int j = 0; j < count; j += LANES)
        totals += *(floats *)(weights + j) = exp_negative(load(weights + j, FLOAT32) - highest);
    summary[0] = highest, summary[1] = sum_lanes(totals);
}

// The weighted sums of `vectors` vectors of the values, from byte `at` of their rows, for `heads` heads.
INLINE void mix(enum dtype dtype, int heads, int vectors, float weights[][TILE], const char *const *rows, int64_t at,
                int64_t count, float *const *out, int64_t place, const char *const *coming, int64_t half) {
    floats sums[TOGETHER][8];
    UNROLL for (int h = 0; h < heads; h++) UNROLL for (int c = 0; c < vectors; c++) sums[h][c] = (floats){0};
    for (int64_t j = 0; j < count; j++) {
        fetch(coming[j], half);
        UNROLL for (int c = 0; c < vectors; c++) {
            floats value = load(rows[j] + at + c * LANES * size_of(dtype), dtype);
            UNROLL for (int h = 0; h < heads; h++) sums[h][c] += weights[h][j] * value;
        }
    }
    UNROLL for (int h = 0; h < heads; h++)
        UNROLL for (int c = 0; c < vectors; c++) *(floats *)(out[h] + place + c * LANES) = sums[h][c];
}

INLINE void mix_all(const struct attention *a, enum dtype dtype, int heads, float weights[][TILE],
                    const char *const *rows, int64_t count, float *const *out, const char *const *coming, int64_t half) {
    int64_t size = a->value_size, first = a->width - size, bytes = size_of(dtype), i = 0;
#define MIX(vectors) \
    for (; i + vectors * LANES <= size; i += vectors * LANES, half = 0) \
    mix(dtype, heads, vectors, weights, rows, (first + i) * bytes, count, out, i, coming, half)
    if (heads == 1) MIX(8);
    MIX(4);
    MIX(1);
    for (int h = 0; h < heads && i < size; h++) {
        floats sum = {0};
        for (int64_t j = 0; j < count; j++)
            sum += weights[h][j] * load_part(rows[j] + (first + i) * bytes, dtype, size - i);
        memcpy(out[h] + i, &sum, (size - i) * sizeof(float));
    }
}

INLINE const int64_t *slots_of(const struct attention *a, int64_t row, int64_t k) {
    return a->slots + (a->bounds[row] + k) * TILE;
}

// An 8-bit row has `width` codes, and then a bfloat16 scale for each group of them.
INLINE void widen_codes(const char *row, int64_t width, float *out) {
    for (int64_t i = 0; i < width; i += GROUP) {
        uint16_t half;
        memcpy(&half, row + width + i / GROUP * 2, 2);
        floats scale = (floats)((words){0} + ((uint32_t)half << 16));
        if (i + GROUP > width)
            for (int64_t j = i; j < width; j++) out[j] = (int8_t)row[j] * scale[0];
        else
            UNROLL for (int c = 0; c < GROUP; c += LANES) *(floats *)(out + i + c) = load_codes(row + i + c) * scale;
    }
}

// Attends with each query head of the task's rows. It fetches the values while it reads the keys, and the `next`
// task's keys while it reads the values. 8-bit rows are first `widened` there, once for all the heads.
INLINE void attend(const struct attention *a, enum dtype dtype, struct task task, struct task next, float *widened) {
    int64_t bytes = widened ? a->width + 2 * CEILING(a->width, GROUP) : a->width * size_of(dtype);
    int64_t group = a->heads / a->key_heads, count = TILE;
    const int64_t *slots = slots_of(a, task.row, task.k), *later = slots_of(a, next.row, next.k);
    while (count && slots[count - 1] == EMPTY) count--;
    const char *rows[TILE], *coming[TILE];
    for (int64_t j = 0; j < TILE; j++) {
        rows[j] = a->stored + (slots[j] * a->key_heads + task.key_head) * bytes;
        coming[j] = a->stored + (later[j] * a->key_heads + next.key_head) * bytes;
        if (widened) {
            fetch(coming[j], bytes);
            widen_codes(rows[j], a->width, widened + j * a->width);
            rows[j] = (const char *)(widened + j * a->width);
        }
    }
    int64_t half = widened ? 0 : bytes / 2, row = task.row, member = 0;
    for (int64_t left = task.rows * group, heads; left; left -= heads, half = 0) {
        heads = left == 4 ? 2 : MIN(left, TOGETHER);
        const float *queries[TOGETHER], *biases[TOGETHER];
        float weights[TOGETHER][TILE], *parts[TOGETHER];
        for (int h = 0; h < heads; h++) {
            int64_t head = task.key_head * group + member, tile = a->bounds[row] + task.k;
            queries[h] = a->query + row * a->query_row_stride + head * a->query_head_stride;
            biases[h] = a->bias ? a->bias + (tile * a->bias_heads + (a->bias_heads > 1 ? head : 0)) * TILE : NULL;
            parts[h] = a->parts + (tile * a->heads + head) * (a->value_size + 2);
            if (++member == group) row++, member = 0;
        }
        for (int64_t j = 0; j < CEILING(count, LANES) * LANES; j += 8) {
            for (int c = 0; c < 8; c++) fetch(rows[j + c] + half, half);
            for (int h = 0; h < heads; h++) dots(dtype, queries[h], rows + j, a->key_size, weights[h] + j);
        }
        for (int h = 0; h < heads; h++) weigh(a, weights[h], count, biases[h], parts[h] + a->value_size);
        if (heads == 1) mix_all(a, dtype, 1, weights, rows, count, parts, coming, half);
        if (heads == 2) mix_all(a, dtype, 2, weights, rows, count, parts, coming, half);
        if (heads == 3) mix_all(a, dtype, 3, weights, rows, count, parts, coming, half);
    }
}

static __attribute__((noinline)) void attend_codes(const struct attention *a, struct task task, struct task next) {
    float widened[TILE * a->width];
    attend(a, FLOAT32, task, next, widened);
}

static void attend_stored(const struct attention *a, struct task task, struct task next) {
    if (a->dtype == FLOAT32) attend(a, FLOAT32, task, next, NULL);
    if (a->dtype == FLOAT16) attend(a, FLOAT16, task, next, NULL);
    if (a->dtype == BFLOAT16) attend(a, BFLOAT16, task, next, NULL);
    if (a->dtype == CODES) attend_codes(a, task, next);
}

// A row's last tile is counted by the quarter, so that threads get equal shares of short rows.
INLINE int64_t cost_of(const int64_t *slots) {
    return 1 + (slots[TILE / 4] != EMPTY) + (slots[TILE / 2] != EMPTY) + (slots[3 * TILE / 4] != EMPTY);
}

INLINE int64_t tiles_of(const struct attention *a, int64_t row) { return a->bounds[row + 1] - a->bounds[row]; }

INLINE int shares_previous(const struct attention *a, int64_t row, int64_t k) {
    return row && row < a->rows && k < MIN(tiles_of(a, row - 1), tiles_of(a, row)) &&
           !memcmp(slots_of(a, row - 1, k), slots_of(a, row, k), TILE * sizeof(int64_t));
}

// Goes through all tasks, and does those that begin between two costs. Returns the cost up to where it stopped.
// Neighbours that share a tile, as beams and a tree's nodes do, read it once. Reading costs as much as one row.
static int64_t attend_between(const struct attention *a, int64_t from, int64_t to) {
    struct task waiting = {0};
    int64_t done = 0;
    for (int64_t row = 0; row < a->rows && done < to; row++)
        for (int64_t k = 0; k < tiles_of(a, row) && done < to; k++) {
            if (shares_previous(a, row, k)) continue;
            struct task task = {row, 1, k, 0};
            while (shares_previous(a, row + task.rows, k)) task.rows++;
            int64_t cost = cost_of(slots_of(a, row, k)) * (1 + task.rows);
            for (; task.key_head < a->key_heads; task.key_head++, done += cost)
                if (from <= done && done < to) {
                    if (waiting.rows) attend_stored(a, waiting, task);
                    waiting = task;
                }
        }
    if (waiting.rows) attend_stored(a, waiting, waiting);
    return done;
}

static void tiles_work(const void *job, int64_t part, int64_t parts) {
    int64_t total = attend_between(job, INT64_MAX, INT64_MAX);
    attend_between(job, total * part / parts, total * (part + 1) / parts);
}

static void join(const struct attention *a, int64_t row, int64_t head) {
    int64_t size = a->value_size, stride = a->heads * (size + 2), tiles = tiles_of(a, row);
    const float *part = a->parts + a->bounds[row] * stride + head * (size + 2);
    float *out = a->out + (row * a->heads + head) * size, highest = a->sinks ? a->sinks[head] : -0x1p127f;
    for (int64_t t = 0; t < tiles; t++) highest = part[t * stride + size] > highest ? part[t * stride + size] : highest;
    float total = a->sinks ? expf(a->sinks[head] - highest) : 0;
    memset(out, 0, size * sizeof(float));
    for (int64_t t = 0; t < tiles; t++, part += stride) {
        float share = expf(part[size] - highest);
        total += share * part[size + 1];
        int64_t i = 0;
        for (; i + LANES <= size; i += LANES) *(floats *)(out + i) += share * load(part + i, FLOAT32);
        for (; i < size; i++) out[i] += share * part[i];
    }
    for (int64_t i = 0; i < size; i++) out[i] /= total;
}

static void join_work(const void *job, int64_t part, int64_t parts) {
    const struct attention *a = job;
    int64_t tasks = a->rows * a->heads;
    for (int64_t task = tasks * part / parts; task < tasks * (part + 1) / parts; task++)
        join(a, task % a->rows, task / a->rows);
}

void step_attention(const float *query, const char *stored, const int64_t *bounds, const int64_t *slots,
                    const float *bias, const float *sinks, float *parts, float *out, int64_t rows, int64_t heads,
                    int64_t key_heads, int64_t width, int64_t key_size, int64_t value_size, int64_t dtype,
                    int64_t query_row_stride, int64_t query_head_stride, int64_t bias_heads,
                    int64_t threads, float scale, float softcap) {
    struct attention a = {query, stored, bounds, slots, bias, sinks, parts, out, rows, heads, key_heads, width,
                          key_size, value_size, dtype, query_row_stride, query_head_stride, bias_heads, scale, softcap};
    run_in_parallel(tiles_work, &a, threads);
    if (bounds[rows] * heads < 256) join_work(&a, 0, 1); // waking the threads would take longer
    else run_in_parallel(join_work, &a, threads);
}
