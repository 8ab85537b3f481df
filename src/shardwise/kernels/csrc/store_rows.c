// A decoding step's keys and values go into the cache, where each head's key is followed by its value.
#include "vector.h"

// Sizes and strides are in bytes.
void store_rows(char *stored, const char *keys, const char *values, const int64_t *slots, int64_t rows, int64_t heads,
                int64_t key_size, int64_t value_size, int64_t slot_stride, int64_t head_stride, int64_t key_row_stride,
                int64_t key_head_stride, int64_t value_row_stride, int64_t value_head_stride) {
    for (int64_t row = 0; row < rows; row++)
        for (int64_t head = 0; head < heads; head++) {
            char *to = stored + slots[row] * slot_stride + head * head_stride;
            memcpy(to, keys + row * key_row_stride + head * key_head_stride, key_size);
            memcpy(to + key_size, values + row * value_row_stride + head * value_head_stride, value_size);
        }
}
