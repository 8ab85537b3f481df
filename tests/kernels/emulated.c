// Runs under qemu-user, and makes the kernel calls that emulated.py writes into the memory that the two share.
// Its arguments are the library, the shared file's descriptor and size, and the names of the kernels.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

// The kernels' threads never wait for each other, so they can take turns.
static int member, members;
static int thread_number(void) { return member; }
static int team_size(void) { return members; }
static void start_team(void (*work)(void *), void *argument, unsigned threads, unsigned flags) {
    for (members = threads, member = 0; member < members; member++) work(argument);
}

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW);
    if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
    void *shared = mmap(0, atol(arguments[3]), PROT_READ | PROT_WRITE, MAP_SHARED, atoi(arguments[2]), 0);
    void (*use_thread_pool)(void *, void *, void *) = dlsym(library, "use_thread_pool");
    void (*in_turn)(const void *, int64_t) = dlsym(library, "in_turn");
    use_thread_pool(start_team, thread_number, team_size);
    setlinebuf(stdout);
    printf("%lu", (uintptr_t)shared);
    for (int i = 4; i < count; i++) printf(" %lu", (uintptr_t)dlsym(library, arguments[i]));
    puts("");
    for (uintptr_t calls, number; scanf("%lu %lu", &calls, &number) == 2; puts("done")) in_turn((void *)calls, number);
}
