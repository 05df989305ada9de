// Runs the driver in an emulator, on a file of tensors that it shares with the test. Each line of input is a request.

#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver.c"

static int32_t three_threads(uint32_t *threads) { return *threads = 3, 0; }

static int32_t last_first(int64_t begin, int64_t end, int64_t grain, void (*run)(int64_t, int64_t, void *), void *all) {
  while (end-- > begin) run(end, end + 1, all);
  return 0;
}

static void *find(const char *name) { return strcmp(name, "torch_parallel_for") ? (void *)three_threads : last_first; }

int main(int count, char **arguments) {
  int file = open(arguments[1], O_RDWR);
  char *memory = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), line[4096];
  link_driver(find, 0);
  setlinebuf(stdout);
  printf("%ld\n", (long)memory);
  while (fgets(line, sizeof line, stdin)) {
    char *request = strtok(line, " \n"), *rest = strtok(0, "\n");
    const int64_t *batch = (const int64_t *)memory;
    if (strcmp(request, "run") == 0) printf("%ld\n", run_batches(batch, batch + 1));
    else printf("%ld\n", (long)dlsym(dlopen(rest, RTLD_NOW), request));
  }
}
