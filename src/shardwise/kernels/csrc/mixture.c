// A block's chosen experts in one call: both products, the activation, the gates and the sum over each token's experts.
// Experts that are read from a disk take several calls, each with those that have arrived.
// Backward computes the first product again, so that forward keeps nothing. The weights get no gradient.
#include <math.h>
#include <stdlib.h>

#include "product.h"

#define MOST_ROWS 128 // of one expert that are multiplied together, so that they stay in the processor's cache
#define DEPTH 64      // rows of a matrix that backward widens together, a BLOCK of columns at a time
#define TILE (LANES == 16 ? 12 : 6) // rows of y whose two vectors of sums stay in registers

// A row of the first product has the gates and then the up projections, or the two in turn, or has no gate.
enum arrangement { HALVES = 1, ALTERNATING, SQUARED_RELU };

// g * sigmoid(slope * g + cubic * g^3) * (u + shift), for a gate g of at most `limit` and a u within it.
struct activation {
    float arrangement, slope, cubic, limit, shift;
};

// All matrices are [outputs, inputs]. A call skips the experts that have no `down`.
struct expert {
    const struct matrix *down;
    const struct matrix *first, *rest; // the first product's rows, in one piece or in two
    const int64_t *order;              // if it is given, output i of the first product is the stored row order[i]
    int64_t first_rows;
};

// Some of one expert's rows. `start` is their place among the sorted choices.
struct group {
    const struct expert *expert;
    int64_t start, rows;
};

struct mixture {
    const float *x, *gates;
    const float *first_bias, *down_bias; // a row for each choice, or null
    const float *grad; // if it is given, the sums are x's gradient
    float *gate_grads;
    double *sums; // A few floats add up exactly in a double, so the order in which experts arrive does not matter.
    float *y;     // the sums so far
    int64_t width, inner, projected, active;
    struct activation activation;
    const int64_t *choices, *tokens; // sorted by expert
    const struct group *groups;
    int64_t count, slices, most_rows;
    int64_t *next_task;
    char *locks; // one for each token's sums
    char *scratch;
    int64_t scratch_bytes; // for each thread
    float *shared;         // the first products, if a group is sliced among threads
};

INLINE floats activated(const struct activation *a, floats gate, floats up) {
    if (a->arrangement == SQUARED_RELU) return choose(gate < 0.f, (floats){0}, gate * gate);
    floats limit = broadcast(a->limit);
    gate = choose(gate > limit, limit, gate);
    up = choose(up > limit, limit, choose(up < -limit, -limit, up));
    floats u = gate * (a->slope + a->cubic * gate * gate);
    floats e = exp_negative(choose(u < 0.f, u, -u));
    return gate * choose(u < 0.f, e, broadcast(1.f)) / (1.f + e) * (up + a->shift);
}

static void activate_row(const struct activation *a, const float *row, float *y, int64_t inner) {
    int64_t step = a->arrangement == ALTERNATING ? 2 : 1, i = 0;
    const float *up = row + (a->arrangement == HALVES ? inner : step - 1);
    for (; step == 1 && i + LANES <= inner; i += LANES)
        *(floats *)(y + i) = activated(a, load(row + i, FLOAT32), load(up + i, FLOAT32));
    for (; i < inner; i += LANES) {
        int64_t count = MIN(LANES, inner - i);
        floats gates = {0}, ups = {0};
        for (int64_t lane = 0; lane < count; lane++)
            gates[lane] = row[(i + lane) * step], ups[lane] = up[(i + lane) * step];
        floats result = activated(a, gates, ups);
        memcpy(y + i, &result, count * sizeof(float));
    }
}

// Multiplies `grad` by the derivatives with respect to the gate and the up projection, and puts them in their place.
INLINE void differentiate(const struct activation *a, floats *gate, floats *up, floats grad) {
    const floats zero = {0}, limit = broadcast(a->limit), g = *gate, v = *up;
    if (a->arrangement == SQUARED_RELU) {
        *gate = *up = choose(g < 0.f, zero, 2 * g * grad);
        return;
    }
    floats low = choose(g > limit, limit, g), u = low * (a->slope + a->cubic * low * low);
    floats e = exp_negative(choose(u < 0.f, u, -u)), high = 1.f / (1.f + e), sigmoid = choose(u < 0.f, e * high, high);
    floats slope = sigmoid + low * e * high * high * (a->slope + 3 * a->cubic * low * low);
    floats within = choose(v > limit, limit, choose(v < -limit, -limit, v));
    *gate = choose(g > limit, zero, grad * slope * (within + a->shift));
    *up = choose(within != v, zero, grad * low * sigmoid);
}

static int gives(const struct activation *a, const float *row, const float *expected, int64_t inner) {
    int64_t step = a->arrangement == ALTERNATING ? 2 : 1, gap = a->arrangement == HALVES ? inner : step - 1;
    for (int64_t i = 0; i < inner; i++) {
        float gate = row[i * step], up = row[i * step + gap];
        float size = (fminf(fabsf(gate), a->limit) + 1) * (fminf(fabsf(up), a->limit) + 1);
        if (!(fabsf(activated(a, broadcast(gate), broadcast(up))[0] - expected[i]) <= 2e-6f * size)) return 0;
    }
    return 1;
}

// Finds the activation that turns `row` into `expected`, and leaves `found` alone if there is none. Families name and
// write their activations in many ways, so the numbers decide.
void find_activation(const float *row, const float *expected, struct activation *found, int64_t count, int64_t inner) {
    const struct activation known[] = {
        {HALVES, 1},                          // SiLU
        {HALVES, 1.5957691216f, 0.0713548163f}, // GELU in its tanh form
        {HALVES, 1.702f, .shift = 1},
        {ALTERNATING, 1.702f, .shift = 1}, // gpt-oss
        {SQUARED_RELU},
    };
    for (size_t kind = 0; kind < sizeof known / sizeof *known; kind++)
        for (int halves = 0; halves <= 256; halves++) {
            struct activation a = known[kind];
            a.limit = halves ? halves / 2.f : INFINITY;
            if (count != (a.arrangement == SQUARED_RELU ? inner : 2 * inner)) break;
            if (!gives(&a, row, expected, inner)) continue;
            *found = a;
            return;
        }
}

static int64_t boundary(int64_t outputs, int64_t slice, int64_t slices) {
    return MIN(CEILING(outputs, BAND) * slice / slices * BAND, outputs);
}

static void project(const struct mixture *m, const struct group *g, int64_t slice, void *prepared, float *y) {
    const struct expert *e = g->expert;
    const struct matrix *pieces[] = {e->first, e->rest};
    int64_t outputs[] = {e->first_rows, m->projected - e->first_rows};
    for (int piece = 0; piece < 2 && pieces[piece]; y += outputs[piece++]) {
        if (!piece || rounds_inputs(e->first) != rounds_inputs(e->rest))
            prepare_rows(pieces[piece], m->x, m->width, m->tokens + g->start, g->rows, m->width, prepared);
        int64_t first = boundary(outputs[piece], slice, m->slices);
        int64_t end = boundary(outputs[piece], slice + 1, m->slices);
        if (first < end) multiply_rows(pieces[piece], prepared, g->rows, m->width, first, end, NULL, y, m->projected);
    }
}

static void add_to_sums(const struct mixture *m, int64_t at, const float *y, int64_t first, int64_t end) {
    int64_t choice = m->choices[at], token = m->tokens[at];
    double *sums = m->sums + token * m->width;
    float gate = m->grad ? 1 : m->gates[choice], *rounded = m->y + token * m->width;
    const float *bias = m->down_bias && !m->grad ? m->down_bias + choice * m->width : NULL;
    typedef double doubles __attribute__((vector_size(LANES * 8), aligned(1), may_alias));
    while (__atomic_test_and_set(m->locks + token, __ATOMIC_ACQUIRE)) continue;
    int64_t i = first;
    for (; i + LANES <= end; i += LANES) {
        floats output = load(y + i, FLOAT32) + (bias ? load(bias + i, FLOAT32) : (floats){0});
        *(doubles *)(sums + i) += __builtin_convertvector(output * gate, doubles);
        *(floats *)(rounded + i) = __builtin_convertvector(*(doubles *)(sums + i), floats);
    }
    for (; i < end; i++) rounded[i] = sums[i] += (y[i] + (bias ? bias[i] : 0)) * gate;
    __atomic_clear(m->locks + token, __ATOMIC_RELEASE);
}

// Gives a row of the first product the model's order and its bias.
static void arrange(const struct mixture *m, const struct group *g, int64_t r, const float *row, float *to) {
    const int64_t *order = g->expert->order;
    const float *bias = m->first_bias ? m->first_bias + m->choices[g->start + r] * m->projected : NULL;
    if (!bias && !order) memcpy(to, row, m->projected * sizeof(float));
    else for (int64_t i = 0; i < m->projected; i++) to[i] = row[order ? order[i] : i] + (bias ? bias[i] : 0);
}

// `projected` may be `spare`, which takes the activations and then the outputs.
static void finish(const struct mixture *m, const struct group *g, int64_t slice, void *prepared,
                   const float *projected, float *spare, float *one_row) {
    const struct expert *e = g->expert;
    int64_t first = boundary(m->width, slice, m->slices), end = boundary(m->width, slice + 1, m->slices);
    if (first == end) return;
    for (int64_t r = 0; r < g->rows; r++) {
        arrange(m, g, r, projected + r * m->projected, one_row);
        activate_row(&m->activation, one_row, spare + r * m->inner, m->inner);
    }
    prepare_rows(e->down, spare, m->inner, NULL, g->rows, m->inner, prepared);
    multiply_rows(e->down, prepared, g->rows, m->inner, first, end, NULL, spare, m->width);
    for (int64_t r = 0; r < g->rows; r++) add_to_sums(m, g->start + r, spare + r * m->width, first, end);
}

// The length of a row of temporaries, with room for whole pairs of vectors.
static int64_t widest(const struct mixture *m) {
    return CEILING(m->width > m->projected ? m->width : m->projected, 32) * 32 + 16;
}

typedef float widened[DEPTH][BLOCK + 16]; // padded, so that its rows map to different sets of the cache

INLINE void add_tile(int rows, const float *x, int64_t x_stride, widened w, int64_t depth, int64_t columns, float *y,
                     int64_t y_stride) {
    for (int64_t column = 0; column < columns; column += 2 * LANES) {
        floats sums[TILE][2];
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < 2; v++)
            sums[r][v] = load(y + r * y_stride + column + v * LANES, FLOAT32);
        for (int64_t k = 0; k < depth; k++) {
            floats left = load(w[k] + column, FLOAT32), right = load(w[k] + column + LANES, FLOAT32);
            UNROLL for (int r = 0; r < rows; r++) {
                floats value = broadcast(x[r * x_stride + k]);
                sums[r][0] += value * left, sums[r][1] += value * right;
            }
        }
        UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < 2; v++)
            *(floats *)(y + r * y_stride + column + v * LANES) = sums[r][v];
    }
}

// y += x W in float32, for a W that is stored as [inputs, outputs]. Rows of y have room for whole pairs of vectors.
static void add_transposed(const struct matrix *m, const float *x, int64_t x_stride, int64_t rows, int64_t inputs,
                           int64_t outputs, float *y, int64_t y_stride) {
    widened w __attribute__((aligned(64))) = {{0}};
    for (int64_t input = 0; input < inputs; input += DEPTH)
        for (int64_t output = 0; output < outputs; output += BLOCK) {
            int64_t depth = MIN(DEPTH, inputs - input), columns = MIN(BLOCK, outputs - output), row = 0;
            for (int64_t k = 0; k < depth; k++) widen_row(m, input + k, output, columns, w[k]);
#define FROM(row) x + (row) * x_stride + input, x_stride, w, depth, columns, y + (row) * y_stride + output, y_stride
            for (; row + TILE <= rows; row += TILE) add_tile(TILE, FROM(row));
            for (; row < rows; row += 4) FOR_ROWS(rows - row, add_tile, FROM(row))
        }
}

static float dot(const float *a, const float *b, int64_t count) {
    floats sums = {0};
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) sums += load(a + i, FLOAT32) * load(b + i, FLOAT32);
    return sum_lanes(sums + load_part(a + i, FLOAT32, count - i) * load_part(b + i, FLOAT32, count - i));
}

// Replaces a row of the first product, in its stored order, by its gradient. `row` is its arranged copy.
static void through_activation(const struct mixture *m, const int64_t *order, const float *row, const float *grad,
                               float weight, float *stored) {
    const struct activation *a = &m->activation;
    int64_t step = a->arrangement == ALTERNATING ? 2 : 1, gap = a->arrangement == HALVES ? m->inner : step - 1;
    for (int64_t i = 0; i < m->inner; i += LANES) {
        int64_t count = MIN(LANES, m->inner - i);
        floats gates = {0}, ups = {0};
        for (int64_t lane = 0, at = i * step; lane < count; lane++, at += step)
            gates[lane] = row[at], ups[lane] = row[at + gap];
        differentiate(a, &gates, &ups, load(grad + i, FLOAT32) * weight);
        for (int64_t lane = 0, at = i * step; lane < count; lane++, at += step)
            stored[order ? order[at] : at] = gates[lane], stored[order ? order[at + gap] : at + gap] = ups[lane];
    }
}

// `projected` has the first product. Room for two more of its size follows it, and then for two rows.
static void backward(const struct mixture *m, const struct group *g, float *projected) {
    const struct expert *e = g->expert;
    int64_t stride = widest(m), size = m->most_rows * stride, bytes = g->rows * stride * sizeof(float);
    float *outer = projected + size, *inner = outer + size, *one_row = inner + size, *hidden = one_row + stride;
    for (int64_t r = 0; r < g->rows; r++)
        memcpy(outer + r * stride, m->grad + m->tokens[g->start + r] * m->width, m->width * sizeof(float));
    add_transposed(e->down, outer, stride, g->rows, m->width, m->inner, memset(inner, 0, bytes), stride);
    for (int64_t r = 0; r < g->rows; r++) {
        int64_t choice = m->choices[g->start + r];
        arrange(m, g, r, projected + r * m->projected, one_row);
        activate_row(&m->activation, one_row, hidden, m->inner);
        float of_bias = m->down_bias ? dot(m->down_bias + choice * m->width, outer + r * stride, m->width) : 0;
        m->gate_grads[choice] = dot(hidden, inner + r * stride, m->inner) + of_bias;
        through_activation(m, e->order, one_row, inner + r * stride, m->gates[choice], projected + r * m->projected);
    }
    memset(outer, 0, bytes);
    add_transposed(e->first, projected, m->projected, g->rows, e->first_rows, m->width, outer, stride);
    if (e->rest)
        add_transposed(e->rest, projected + e->first_rows, m->projected, g->rows, m->projected - e->first_rows,
                       m->width, outer, stride);
    for (int64_t r = 0; r < g->rows; r++) add_to_sums(m, g->start + r, outer + r * stride, 0, m->width);
}

// Threads take the next task when they are free, because groups differ in size and a reader may hold up a core.
static void run_tasks(const struct mixture *m, int64_t part, int projects, int finishes) {
    char *prepared = m->scratch + part * m->scratch_bytes;
    float *spare = (float *)(prepared + prepared_bytes(m->most_rows, widest(m)));
    for (int64_t task; (task = __atomic_fetch_add(m->next_task, 1, __ATOMIC_RELAXED)) < m->count * m->slices;) {
        const struct group *g = m->groups + task / m->slices;
        float *projected = m->slices > 1 ? m->shared + g->start * m->projected : spare;
        if (projects) project(m, g, task % m->slices, prepared, projected);
        if (m->grad) backward(m, g, projected);
        else if (finishes) finish(m, g, task % m->slices, prepared, projected, spare, spare + m->most_rows * widest(m));
    }
}

static void whole_work(const void *job, int64_t part, int64_t parts) { run_tasks(job, part, 1, 1); }
static void project_work(const void *job, int64_t part, int64_t parts) { run_tasks(job, part, 1, 0); }
static void finish_work(const void *job, int64_t part, int64_t parts) { run_tasks(job, part, 0, 1); }

static int larger_first(const void *one, const void *other) {
    const struct group *a = one, *b = other;
    if (a->rows != b->rows) return a->rows > b->rows ? -1 : 1;
    return (a->start > b->start) - (a->start < b->start);
}

// A thread takes a whole group if that keeps all threads busy. Otherwise each group's outputs are sliced.
static int64_t slices_for(const struct mixture *m, int64_t rows, int64_t threads) {
    int64_t largest = m->groups[0].rows, slices = 1;
    if (m->grad) return 1;
    if (m->count >= 4 * threads && 2 * largest * threads <= rows + 8 * m->count) return 1;
    if (largest != m->groups[m->count - 1].rows) return threads;
    while (m->count * slices % threads) slices++;
    return slices;
}

// Returns 0 if there was no memory for its temporaries.
static int add_experts(struct mixture *m, const struct expert *table, const int64_t *chosen, int64_t tokens,
                       int64_t experts, int64_t threads) {
    int64_t total = tokens * m->active, rows = 0, next_task = 0;
    // All threads' rows together are about as many as the choices at most, which is what a plan allows for.
    m->most_rows = MIN(MIN(tokens, MOST_ROWS), CEILING(total, 16 * threads) * 16);
    int64_t most_groups = experts + total / m->most_rows;
    int64_t *ends = calloc((experts + 2 * total) * sizeof(int64_t) + most_groups * sizeof(struct group) + tokens, 1);
    if (!ends) return 0;
    int64_t *choices = ends + experts, *owners = choices + total;
    struct group *groups = (struct group *)(owners + total);
#define IS_HERE(choice) ((uint64_t)chosen[choice] < (uint64_t)experts && table[chosen[choice]].down)
    for (int64_t choice = 0; choice < total; choice++)
        if (IS_HERE(choice)) ends[chosen[choice]]++;
    for (int64_t expert = 0; expert < experts; expert++) {
        int64_t count = ends[expert];
        for (int64_t done = 0; done < count; done += m->most_rows)
            groups[m->count++] = (struct group){table + expert, rows + done, MIN(m->most_rows, count - done)};
        ends[expert] = rows;
        rows += count;
    }
    for (int64_t choice = 0; choice < total; choice++) {
        if (!IS_HERE(choice)) continue;
        int64_t at = ends[chosen[choice]]++;
        choices[at] = choice, owners[at] = choice / m->active;
    }
    if (!rows) return free(ends), 1;
    qsort(groups, m->count, sizeof(struct group), larger_first);
    m->choices = choices, m->tokens = owners, m->groups = groups, m->locks = (char *)(groups + most_groups);
    m->next_task = &next_task, m->most_rows = groups[0].rows, m->slices = slices_for(m, rows, threads);
    int64_t spare_rows = (m->grad ? 3 : 1) * m->most_rows + 2;
    m->scratch_bytes = prepared_bytes(m->most_rows, widest(m)) + spare_rows * widest(m) * sizeof(float);
    int64_t shared_bytes = m->slices > 1 ? CEILING(rows * m->projected, 16) * 64 : 0;
    char *memory = malloc(threads * m->scratch_bytes + shared_bytes + 64);
    if (!memory) return free(ends), 0;
    m->scratch = memory + -(uintptr_t)memory % 64;
    m->shared = (float *)(m->scratch + threads * m->scratch_bytes);
    run_in_parallel(m->slices > 1 ? project_work : whole_work, m, threads);
    next_task = 0;
    if (m->slices > 1) run_in_parallel(finish_work, m, threads);
    return free(memory), free(ends), 1;
}

// x, `grad`, `sums` and y are [tokens, width], and `chosen`, `gates` and `gate_grads` are [tokens, active].
// A block's first call `starts` the sums. If y's `grad` is given, y takes x's gradient instead.
void mixture(const float *x, const int64_t *chosen, const float *gates, const float *first_bias,
             const float *down_bias, const struct activation *activation, const float *grad,
             const struct expert *table, double *sums, float *y, float *gate_grads, int64_t starts, int64_t experts,
             int64_t tokens, int64_t active, int64_t width, int64_t inner, int64_t threads) {
    struct mixture m = {x, gates, first_bias, down_bias, grad, gate_grads, sums, y, width, inner,
                        activation->arrangement == SQUARED_RELU ? inner : 2 * inner, active, *activation};
    if (starts) memset(sums, 0, tokens * width * sizeof(double)), memset(y, 0, tokens * width * sizeof(float));
    if (tokens && !add_experts(&m, table, chosen, tokens, experts, threads))
        for (int64_t i = 0; i < tokens * width; i++) y[i] = sums[i] = NAN; // which is reported, unlike a missing expert
}
