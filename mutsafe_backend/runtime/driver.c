// Runs a batch of kernels on OpenMP's threads, which torch's own operators share.

#include <stdint.h>
#ifdef _OPENMP
#include <omp.h>
#endif

// Below this much work, waking other threads takes longer than it saves.
enum { PARALLEL_WORK = 1 << 15 };

// A kernel does its tasks from `begin` up to `end`, and returns the mask of its failed checks.
typedef int (*kernel)(const int64_t *arguments, int64_t begin, int64_t end);

// A batch is a sequence of 64-bit words: the thread count, the job count, and then the jobs.
typedef struct {
  int64_t function, tasks, work, argument_count, arguments[];
} job;

static const job *next(const job *j) { return (const job *)(j->arguments + j->argument_count); }

static int run_share(const job *j, int64_t jobs, int64_t thread, int64_t threads) {
  int failed = 0;
  for (int64_t i = 0; i < jobs; i++, j = next(j)) {
    int64_t begin = j->tasks * thread / threads, end = j->tasks * (thread + 1) / threads;
    if (j->work < PARALLEL_WORK) begin = 0, end = i % threads == thread ? j->tasks : 0;
    if (begin < end) failed |= ((kernel)j->function)(j->arguments, begin, end);
  }
  return failed;
}

int run_batch(const int64_t *batch) {
  const job *first = (const job *)(batch + 2), *j = first;
  int64_t threads = batch[0], jobs = batch[1], work = 0, tasks = 0;
  for (int64_t i = 0; i < jobs; i++, j = next(j)) work += j->work, tasks += j->tasks;
#ifdef _OPENMP
  if (threads > 1 && tasks > 1 && work >= PARALLEL_WORK) {
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    failed |= run_share(first, jobs, omp_get_thread_num(), omp_get_num_threads());
    return failed;
  }
#endif
  return run_share(first, jobs, 0, 1);
}
