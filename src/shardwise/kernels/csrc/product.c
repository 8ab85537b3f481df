// Chooses the kernel for a product, and shares its outputs among the threads.
#include "product.h"

#include "integers.h"

#define NAME(name, ...) " " #name
// By `enum dtype`. Python passes a format's place in this list, and so never one that is not here.
const char *const format_names = "torch.float32 torch.float16 torch.bfloat16 four_bits fp8" INTEGER_FORMATS(NAME);

#define LEAST_SHARED 32768 // fewer inputs than this are rounded before other threads could wake

// For the formats that are multiplied in float32, and for any that is stored as [inputs, outputs].
static void in_floats(struct product p, int64_t first, int64_t end) {
    for (int64_t left = p.rows; left > 0 && first < end; left -= p.rows) {
        p.rows = MIN(left, SOME_ROWS);
        if (!p.inputs_first && LANES >= 8 && p.rows > (LANES == 8 ? 4 : 12)) some_rows(&p, first, end);
        else if (is_packed(p.weight.dtype)) packed_rows(&p, first, end);
        else few_rows(&p, first, end);
        p.x += p.rows * p.inputs, p.y += p.rows * p.outputs;
    }
}

// After the first row of x, the others find a band of W in the cache.
static void one_by_one(struct product p, int64_t first, int64_t end) {
    const struct rounded *x = (const struct rounded *)p.x;
    float *y = p.y;
    for (int64_t step = p.rows == 1 ? end - first : BAND; first < end; first += step)
        for (int64_t row = 0; row < p.rows; row++) {
            p.x = (const float *)(x + row * CEILING(p.inputs, BLOCK)), p.y = y + row * p.outputs;
            integer_formats[p.weight.dtype].one_row(&p, first, MIN(first + step, end));
        }
}

void prepare_rows(const struct matrix *m, const float *x, int64_t stride, const int64_t *chosen, int64_t rows,
                  int64_t inputs, void *prepared) {
    if (rounds_inputs(m)) return round_rows(x, stride, chosen, rows, inputs, prepared, 0, 1);
    for (int64_t row = 0; row < rows; row++)
        memcpy((float *)prepared + row * inputs, x + (chosen ? chosen[row] : row) * stride, inputs * sizeof(float));
}

void multiply_rows(const struct matrix *m, const void *prepared, int64_t rows, int64_t inputs, int64_t first,
                   int64_t end, const float *bias, float *y, int64_t stride) {
    struct product p = {prepared, *m, bias, y, rows, inputs, stride, 0};
    if (!rounds_inputs(m)) in_floats(p, first, end);
    else if (rows < PANEL_ROWS) one_by_one(p, first, end);
    else panel_rows(&p, first, end);
}

// Each thread computes one range of outputs, in whole vectors or blocks if they lie along the stored rows.
static void float_work(const void *job, int64_t part, int64_t parts) {
    const struct product *p = job;
    int64_t unit = !p->inputs_first ? 1 : is_packed(p->weight.dtype) ? block_length(p->weight.dtype) : LANES;
    int64_t units = CEILING(p->outputs, unit);
    in_floats(*p, units * part / parts * unit, MIN(units * (part + 1) / parts * unit, p->outputs));
}

struct slab {
    struct product product;
    void *prepared;
    int64_t *next; // the first output that no thread has taken
};

static void rounding_work(const void *job, int64_t part, int64_t parts) {
    const struct slab *s = job;
    round_rows(s->product.x, s->product.inputs, 0, s->product.rows, s->product.inputs, s->prepared, part, parts);
}

// Threads take ever smaller ranges, so that they end together even if one is slower.
static void integer_work(const void *job, int64_t part, int64_t parts) {
    const struct slab *s = job;
    const struct product *p = &s->product;
    for (int64_t first = 0; first < p->outputs;) {
        int64_t end = MIN(first + CEILING(2 * (p->outputs - first), 3 * parts * BAND) * BAND, p->outputs);
        if (!__atomic_compare_exchange_n(s->next, &first, end, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) continue;
        multiply_rows(&p->weight, s->prepared, p->rows, p->inputs, first, end, p->bias, p->y, p->outputs);
        first = end;
    }
}

// y = x W + bias. If W is an integer format stored as [outputs, inputs], `scratch` has room to prepare a slab of rows.
void product(const float *x, const struct matrix *weight, const float *bias, float *y, void *scratch, int64_t rows,
             int64_t inputs, int64_t outputs, int64_t inputs_first, int64_t threads) {
    struct product p = {x, *weight, bias, y, rows, inputs, outputs, inputs_first};
    if (weight->dtype == FORMAT_draft && !inputs_first && rough_rows(&p, threads)) return;
    if (weight->dtype == FORMAT_draft && LANES != 8 && rows < PANEL_ROWS) p.weight.dtype = FOUR_BITS; // which is as fast
    if (inputs_first || !rounds_inputs(&p.weight)) return run_in_parallel(float_work, &p, threads);
    for (int64_t left = rows; left > 0; left -= p.rows) {
        int64_t next = 0;
        p.rows = MIN(left, SLAB);
        struct slab slab = {p, scratch, &next};
        if (p.rows * inputs < LEAST_SHARED) rounding_work(&slab, 0, 1);
        else run_in_parallel(rounding_work, &slab, threads);
        run_in_parallel(integer_work, &slab, threads);
        p.x += p.rows * inputs, p.y += p.rows * outputs;
    }
}
