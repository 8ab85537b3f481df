// Runs kernels on the OpenMP pool that torch loaded. A second pool would compete with it for the cores,
// so this library links no OpenMP runtime and is given pointers to three functions of torch's.
#include "vector.h"

static void (*start_team)(void (*)(void *), void *, unsigned threads, unsigned flags);
static int (*thread_number)(void);
static int (*team_size)(void);

void use_thread_pool(void *gomp_parallel, void *omp_get_thread_num, void *omp_get_num_threads) {
    start_team = gomp_parallel;
    thread_number = omp_get_thread_num;
    team_size = omp_get_num_threads;
}

struct call {
    work_function work;
    const void *job;
};

static void join_in(void *argument) {
    struct call *call = argument;
    call->work(call->job, thread_number(), team_size());
}

void run_in_parallel(work_function work, const void *job, int threads) {
    struct call call = {work, job};
    start_team(join_in, &call, threads, 0);
}
