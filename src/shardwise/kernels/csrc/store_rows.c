// pool[pools[row], :, slots[row]] = new[row]: a decoding step's keys or values go into the cache.
#include "vector.h"

void store_rows(float *pool, const float *new, const int64_t *pools, const int64_t *slots, int64_t rows, int64_t heads,
                int64_t size, int64_t pool_stride, int64_t head_stride, int64_t slot_stride, int64_t new_row_stride,
                int64_t new_head_stride, int64_t pools_stride, int64_t slots_stride) {
    for (int64_t row = 0; row < rows; row++) {
        float *to = pool + pools[row * pools_stride] * pool_stride + slots[row * slots_stride] * slot_stride;
        for (int64_t head = 0; head < heads; head++)
            memcpy(to + head * head_stride, new + row * new_row_stride + head * new_head_stride, size * sizeof(float));
    }
}
