// Attention for many queries in float32, with each one's log-sum-exp. Each query has a lane of a vector, so the keys and
// values are only broadcast, and the softmax needs no sum across lanes. It runs over a stretch of the keys at a time.
#include <float.h>
#include <math.h>

#include "vector.h"

#define WIDTH (LANES == 16 ? 4 : 2) // vectors of queries that are computed together
#define QUERIES (WIDTH * LANES)
#define TILE 6
#define KEYS (8 * TILE)
#define MOST_SIZE 264 // of a head, in whole tiles; kernels/fused_attention.py keeps to it

// A tensor of [rows, heads, tokens, last]. Only the bias may have another last stride than 1.
struct strides {
    int64_t row, head, token, last;
};

struct attention {
    const float *query, *key, *value, *bias;
    float *out, *sums; // [rows, queries, heads, value size] and [rows, heads, queries]
    const struct strides *of; // the first four, in that order
    int64_t rows, heads, key_heads, queries, keys, size, value_size, causal;
    float scale;
    int64_t *next; // the first block of queries that no thread has taken
};

// y[t] = y[t] * kept + the sum over i of a[t * across + i * along] * x[i]. Without `kept`, y starts from zero.
INLINE void tile(int width, const float *a, int across, int along, const floats *x, int64_t depth, const floats *kept,
                 floats *y) {
    floats sums[TILE][WIDTH];
    UNROLL for (int t = 0; t < TILE; t++) UNROLL for (int v = 0; v < width; v++) {
        sums[t][v] = (floats){0};
        if (kept) sums[t][v] = y[t * WIDTH + v] * kept[v];
    }
    for (int64_t i = 0; i < depth; i++, a += along, x += WIDTH)
        UNROLL for (int t = 0; t < TILE; t++) UNROLL for (int v = 0; v < width; v++) sums[t][v] += x[v] * a[t * across];
    UNROLL for (int t = 0; t < TILE; t++) UNROLL for (int v = 0; v < width; v++) y[t * WIDTH + v] = sums[t][v];
}

// Turns a vector of queries' scores into weights. Returns what their sums over the earlier keys must be multiplied by.
INLINE floats soften(floats *scores, int64_t keys, floats *highest, floats *total) {
    floats most = *highest, sum = {0};
    for (int64_t k = 0; k < keys; k++) most = choose(scores[k * WIDTH] > most, scores[k * WIDTH], most);
    for (int64_t k = 0; k < keys; k++) sum += scores[k * WIDTH] = exp_negative(scores[k * WIDTH] - most);
    floats kept = exp_negative(*highest - most);
    *highest = most, *total = *total * kept + sum;
    return kept;
}

// Rows far apart would compete for the same lines of the cache, and a tile may read past their ends.
INLINE void copy_rows(float *to, const float *from, int64_t stride, int64_t count, int64_t size) {
    for (int64_t k = 0; k < count; k++) memcpy(to + k * MOST_SIZE, from + k * stride, size * sizeof *to);
}

INLINE void attend(int width, const struct attention *a, int64_t row, int64_t head, int64_t first, float *near) {
    floats query[MOST_SIZE * WIDTH] __attribute__((aligned(64))), out[MOST_SIZE * WIDTH] __attribute__((aligned(64)));
    floats scores[KEYS * WIDTH] __attribute__((aligned(64))), highest[WIDTH], total[WIDTH] = {0}, kept[WIDTH];
    const struct strides *of = a->of;
    int64_t count = MIN(QUERIES, a->queries - first), key_head = head / (a->heads / a->key_heads);
    const float *own = a->query + row * of[0].row + head * of[0].head + first * of[0].token;
    const float *key = a->key + row * of[1].row + key_head * of[1].head;
    const float *value = a->value + row * of[2].row + key_head * of[2].head;
    memset(query, 0, a->size * WIDTH * sizeof *query);
    memset(out, 0, CEILING(a->value_size, TILE) * TILE * WIDTH * sizeof *out);
    for (int64_t q = 0; q < count; q++)
        for (int64_t i = 0; i < a->size; i++) ((stored_float *)query)[i * QUERIES + q] = own[q * of[0].token + i] * a->scale;
    UNROLL for (int v = 0; v < width; v++) highest[v] = broadcast(-FLT_MAX);
    for (int64_t start = 0, end = a->causal ? MIN(first + count, a->keys) : a->keys; start < end; start += KEYS) {
        int64_t keys = MIN(KEYS, end - start);
        stored_float *each = (stored_float *)scores;
        copy_rows(near, key + start * of[1].token, of[1].token, keys, a->size);
        for (int64_t k = 0; k < keys; k += TILE)
            tile(width, near + k * MOST_SIZE, MOST_SIZE, 1, query, a->size, 0, scores + k * WIDTH);
        for (int64_t q = 0; a->bias && q < count; q++) {
            const float *bias = a->bias + row * of[3].row + head * of[3].head + (first + q) * of[3].token;
            for (int64_t k = 0; k < keys; k++) each[k * QUERIES + q] += bias[(start + k) * of[3].last];
        }
        for (int64_t k = 0; a->causal && k < keys; k++)
            for (int64_t q = 0; q < start + k - first; q++) each[k * QUERIES + q] = -INFINITY;
        UNROLL for (int v = 0; v < width; v++) kept[v] = soften(scores + v, keys, highest + v, total + v);
        copy_rows(near, value + start * of[2].token, of[2].token, keys, a->value_size);
        for (int64_t i = 0; i < a->value_size; i += TILE) tile(width, near + i, 1, MOST_SIZE, scores, keys, kept, out + i * WIDTH);
    }
    for (int64_t q = 0; q < count; q++) {
        float sum = total[q / LANES][q % LANES], share = sum ? 1 / sum : 0;
        float *to = a->out + ((row * a->queries + first + q) * a->heads + head) * a->value_size;
        for (int64_t i = 0; i < a->value_size; i++) to[i] = ((stored_float *)out)[i * QUERIES + q] * share;
        a->sums[(row * a->heads + head) * a->queries + first + q] = highest[q / LANES][q % LANES] + logf(sum);
    }
}

// Later queries see more keys, so a head's blocks are taken from its last, and the threads end together.
static void attention_work(const void *job, int64_t part, int64_t parts) {
    const struct attention *a = job;
    float near[KEYS * MOST_SIZE] __attribute__((aligned(64))) = {0};
    int64_t blocks = CEILING(a->queries, QUERIES), at;
    while ((at = __atomic_fetch_add(a->next, 1, __ATOMIC_RELAXED)) < a->rows * a->heads * blocks) {
        int64_t row = at / blocks / a->heads, head = at / blocks % a->heads, first = (blocks - 1 - at % blocks) * QUERIES;
        if (a->queries - first <= QUERIES / 2) attend(WIDTH / 2, a, row, head, first, near);
        else attend(WIDTH, a, row, head, first, near);
    }
}

// If it is causal, query i sees the keys up to i. The bias may be null.
void prompt_attention(const float *query, const float *key, const float *value, const float *bias, float *out,
                      float *sums, const struct strides *of, int64_t rows, int64_t heads, int64_t key_heads,
                      int64_t queries, int64_t keys, int64_t size, int64_t value_size, int64_t causal, int64_t threads,
                      float scale) {
    int64_t next = 0;
    struct attention a = {query, key, value, bias, out, sums, of,
                          rows, heads, key_heads, queries, keys, size, value_size, causal, scale, &next};
    run_in_parallel(attention_work, &a, threads);
}
