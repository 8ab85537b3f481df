// Stands in front of torch's allocator for the host, and gives a freed tensor's memory to the next of the same size.
//
// Before a new buffer would take the live and the kept ones together above the most that were ever live at once, kept
// ones are freed. So the peak is what it would be without the cache.
//
// torch's interface is the C++ class c10::Allocator. This builds without torch's headers, so the class is written out
// as the Itanium ABI lays it out, and `adopt` refuses an allocator that looks different.
#define _DEFAULT_SOURCE
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

#define SMALLEST (128 << 10) // malloc itself reuses smaller buffers
#define MOST_BUFFERS 2048
#define HUGE_PAGE ((uintptr_t)2 << 20)

typedef void (*deleter)(void *);

struct data_ptr {
    void *data;
    deleter release;
    void *context;
    int8_t device_type, device_index;
};

struct allocator {
    const struct methods *methods;
};

struct methods {
    void *destructors[2];
    struct data_ptr (*allocate)(struct allocator *, size_t);
    void *is_simple_data_ptr;
    deleter (*raw_deleter)(const struct allocator *);
    void *copy_data;
};

struct class {
    void *offset, *type_info;
    struct methods methods;
};

struct buffer {
    void *data;
    size_t size;
    uint64_t freed_at; // 0 while a tensor has it
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct class our_class;
static struct allocator ours = {&our_class.methods}, *theirs;
static struct data_ptr their_result;
static struct buffer buffers[MOST_BUFFERS];
static int count, users;
static size_t spare; // how far the live and the kept bytes are below their peak
static uint64_t frees;

static struct buffer *find(void *data) {
    for (int i = 0; i < count; i++)
        if (buffers[i].data == data) return buffers + i;
    return NULL;
}

static void evict(struct buffer *b) {
    their_result.release(b->data);
    spare += b->size;
    *b = buffers[--count];
}

// The latest to be freed is the likeliest to be in the processor's cache.
static struct buffer *kept_of_size(size_t size) {
    struct buffer *best = NULL;
    for (struct buffer *b = buffers; b < buffers + count; b++)
        if (b->size == size && b->freed_at > (best ? best->freed_at : 0)) best = b;
    return best;
}

static struct buffer *kept_longest(void) {
    struct buffer *best = NULL;
    for (struct buffer *b = buffers; b < buffers + count; b++)
        if (b->freed_at && (!best || b->freed_at < best->freed_at)) best = b;
    return best;
}

static void release(void *data) {
    pthread_mutex_lock(&lock);
    struct buffer *b = find(data);
    if (b) b->freed_at = ++frees;
    pthread_mutex_unlock(&lock);
    if (!b) their_result.release(data);
}

// Returns a kept buffer, or else makes room for a new one.
static void *reuse(size_t size) {
    pthread_mutex_lock(&lock);
    struct buffer *b = kept_of_size(size);
    void *data = b ? b->data : NULL;
    if (b) b->freed_at = 0;
    else {
        while (spare < size && (b = kept_longest())) evict(b);
        spare = spare > size ? spare - size : 0;
    }
    pthread_mutex_unlock(&lock);
    return data;
}

static void track(void *data, size_t size) {
    pthread_mutex_lock(&lock);
    struct buffer *b = find(data); // It is listed only if its last owner freed it without us.
    if (!b && users && count < MOST_BUFFERS) b = buffers + count++;
    if (b) *b = (struct buffer){data, size, 0};
    pthread_mutex_unlock(&lock);
}

// One fault then supplies 2 MiB. Only whole huge pages inside the buffer are asked for, so it takes no more memory.
static void ask_for_huge_pages(void *data, size_t size) {
#ifdef MADV_HUGEPAGE
    uintptr_t first = ((uintptr_t)data + HUGE_PAGE - 1) & -HUGE_PAGE, end = ((uintptr_t)data + size) & -HUGE_PAGE;
    if (first < end) madvise((void *)first, end - first, MADV_HUGEPAGE);
#endif
}

static struct data_ptr allocate(struct allocator *self, size_t size) {
    if (size < SMALLEST) return theirs->methods->allocate(theirs, size);
    struct data_ptr result = their_result;
    void *data = reuse(size);
    if (!data) {
        data = theirs->methods->allocate(theirs, size).data; // This may throw, so the lock is not held.
        track(data, size);
        ask_for_huge_pages(data, size);
    }
    result.data = result.context = data;
    result.release = release;
    return result;
}

static deleter raw_deleter(const struct allocator *self) { return release; }

static int adopt(struct allocator *given, void *is_simple_data_ptr) {
    if (given->methods->is_simple_data_ptr != is_simple_data_ptr) return 0;
    struct data_ptr sample = given->methods->allocate(given, 1);
    if (sample.context != sample.data || sample.release != given->methods->raw_deleter(given)) return 0;
    sample.release(sample.data);
    our_class = *(const struct class *)((const char *)given->methods - offsetof(struct class, methods));
    our_class.methods.allocate = allocate;
    our_class.methods.raw_deleter = raw_deleter;
    theirs = given, their_result = sample;
    return 1;
}

// Adds `change` to the number of users. When the last one leaves, torch has its allocator back and nothing is kept.
// An allocator that the program has put in place of torch's default is left alone.
void cache_buffers(struct allocator *(*current)(void), struct allocator *(*usual)(void),
                   void (*install)(struct allocator *, uint8_t), void *is_simple_data_ptr, int64_t change) {
    pthread_mutex_lock(&lock);
    users += change;
    if (users && current() == usual() && (theirs || adopt(usual(), is_simple_data_ptr))) install(&ours, 0);
    if (!users) {
        if (current() == &ours) install(theirs, 0);
        for (struct buffer *b; (b = kept_longest());) evict(b);
        count = spare = 0;
    }
    pthread_mutex_unlock(&lock);
}
