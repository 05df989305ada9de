// Runs batches of kernels on torch's own threads.

#include <stdint.h>

// Below so much work, waking other threads takes longer than it saves, and so does starting new ones.
enum { PARALLEL_WORK = 1 << 15, WORK_FOR_NEW_THREADS = 1 << 21 };

// A kernel does its tasks from `begin` up to `end`, and returns the mask of its failed checks. One that is alone in
// its batch may leave memory in `kept`. It is then called again, for its epilogue, once all shares are done.
typedef int (*kernel)(const int64_t *arguments, int64_t begin, int64_t end, void **kept);

// A batch is a sequence of 64-bit words: the job count, and then the jobs.
typedef struct {
  int64_t function, tasks, work, argument_count, arguments[];
} job;

// A batch that is being run in `count` shares.
typedef struct {
  const job *first;
  int64_t jobs, count;
  uint64_t float_mode;
  void **kept;  // For each share.
  int failed;
} shares;

// Functions of torch and of Python are looked up by name at run time, so none of their headers is needed.
#define LINK(name) name = find(#name)

typedef void (*range_function)(int64_t begin, int64_t end, void *context);
static int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, range_function, void *context);
static int32_t (*torch_get_num_threads)(uint32_t *threads);
// Linked only in a process that may have inherited a pool without its threads. See forks.py.
static void (*GOMP_parallel)(void (*)(void *), void *context, unsigned threads, unsigned flags);

static void link_driver(void *(*find)(const char *), int may_have_dead_pool) {
  LINK(torch_parallel_for), LINK(torch_get_num_threads);
  if (may_have_dead_pool) LINK(GOMP_parallel);
}

// The register in which `torch.set_flush_denormal` keeps its setting. Each thread has its own.
#if defined(__x86_64__)
static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
static uint64_t float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
static uint64_t float_mode(void) { return 0; }
static void set_float_mode(uint64_t mode) {}
#endif

static const job *next(const job *j) { return (const job *)(j->arguments + j->argument_count); }

static int run_share(const job *j, int64_t jobs, int64_t share, int64_t count, void **kept) {
  int failed = 0;
  for (int64_t i = 0; i < jobs; i++, j = next(j)) {
    int64_t begin = j->tasks * share / count, end = j->tasks * (share + 1) / count;
    if (j->work < PARALLEL_WORK) begin = 0, end = i % count == share ? j->tasks : 0;
    if (begin < end) failed |= ((kernel)j->function)(j->arguments, begin, end, kept);
  }
  return failed;
}

// A worker takes on the caller's mode, because eager would do much of this work on the calling thread.
static void run_shares(int64_t begin, int64_t end, void *context) {
  shares *all = context;
  uint64_t own_mode = float_mode();
  set_float_mode(all->float_mode);
  for (int64_t share = begin; share < end; share++) {
    int failed = run_share(all->first, all->jobs, share, all->count, &all->kept[share]);
    if (failed) __atomic_fetch_or(&all->failed, failed, __ATOMIC_RELAXED);
  }
  set_float_mode(own_mode);
}

static void run_on_threads(void *context) {
  shares *all = context;
  if (torch_parallel_for(0, all->count, 1, run_shares, all)) all->failed = -1;
}

// Runs the batch at `*words`, and moves that pointer past it.
static int run_batch(const int64_t **words) {
  const job *first = (const job *)(*words + 1), *j = first;
  int64_t jobs = **words, work = 0, tasks = 0;
  for (int64_t i = 0; i < jobs; i++, j = next(j)) work += j->work, tasks += j->tasks;
  *words = (const int64_t *)j;
  uint32_t threads = 1;
  if (tasks > 1 && work >= (GOMP_parallel ? WORK_FOR_NEW_THREADS : PARALLEL_WORK)) torch_get_num_threads(&threads);

  void *kept[threads];
  for (uint32_t share = 0; share < threads; share++) kept[share] = 0;
  shares all = {first, jobs, threads, float_mode(), kept};
  if (threads == 1) all.failed = run_share(first, jobs, 0, 1, kept);
  // Inside another region, even one of a single thread, GNU OpenMP leaves its pool alone and starts threads anew.
  else if (GOMP_parallel) GOMP_parallel(run_on_threads, &all, 1, 0);
  else run_on_threads(&all);
  for (uint32_t share = 0; share < threads; share++)
    if (kept[share]) run_share(first, jobs, share, threads, &kept[share]);
  return all.failed;
}

// Runs batches in order until one fails. The result has that batch's number above its 32-bit mask, or is negative.
static int64_t run_batches(const int64_t *words, const int64_t *end) {
  for (int64_t number = 0; words < end; number++) {
    int failed = run_batch(&words);
    if (failed) return failed < 0 ? failed : number << 32 | failed;
  }
  return 0;
}
