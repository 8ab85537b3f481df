// Calls a list of kernels one after another, so that a replayed step does not return to Python between them.
#include "vector.h"

#define WORDS 24 // pointers and integers
#define FLOATS 4

// Every kernel takes 64-bit words and then floats. In the calling conventions of x86-64 and AArch64 the two kinds go
// in separate registers, and the caller owns the stack, so a kernel never sees the arguments beyond its own.
#define EIGHT(word) word(0), word(1), word(2), word(3), word(4), word(5), word(6), word(7)
#define TYPE(i) int64_t, int64_t, int64_t
#define VALUE(i) c->words[3 * i], c->words[3 * i + 1], c->words[3 * i + 2]

struct call {
    void (*kernel)(EIGHT(TYPE), float, float, float, float);
    int64_t words[WORDS];
    float floats[FLOATS];
};

void in_turn(const struct call *calls, int64_t count) {
    for (const struct call *c = calls; c < calls + count; c++)
        c->kernel(EIGHT(VALUE), c->floats[0], c->floats[1], c->floats[2], c->floats[3]);
}
