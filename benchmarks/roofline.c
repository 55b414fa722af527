// Prints the bytes per second that THREADS threads can read, and their float32 operations per second.
//   roofline THREADS
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __AVX512F__
typedef float Vec __attribute__((vector_size(64)));
#elif defined __AVX__
typedef float Vec __attribute__((vector_size(32)));
#else
typedef float Vec __attribute__((vector_size(16)));
#endif
#ifdef __aarch64__
#define KEEP(vector) __asm__ volatile("" : "+w"(vector))
#else
#define KEEP(vector) __asm__ volatile("" : "+x"(vector))
#endif

enum { STREAMS = 4, CHAINS = 12, STEPS = 20000000, REPEATS = 20 };

static void read_share(const Vec *data, size_t count) {
  size_t stride = count / omp_get_num_threads() / STREAMS;
  const Vec *mine = data + omp_get_thread_num() * STREAMS * stride;
  for (size_t i = 0; i < stride; i++)
    for (int s = 0; s < STREAMS; s++) {
      Vec v = mine[s * stride + i];
      KEEP(v);
    }
}

static void multiply_and_add(void) {
  Vec x[CHAINS], zero = {0};
#pragma GCC unroll CHAINS
  for (int c = 0; c < CHAINS; c++) x[c] = zero + (float)c;
  for (long i = 0; i < STEPS; i++)
#pragma GCC unroll CHAINS
    for (int c = 0; c < CHAINS; c++) {
      Vec v = x[c] * .999f + .001f;
      KEEP(v);
      x[c] = v;
    }
}

int main(int count, char **arguments) {
  int threads = count > 1 ? atoi(arguments[1]) : 1;
  size_t bytes = 272u << 20;
  Vec *data = aligned_alloc(1 << 21, bytes);
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  memset(data, 1, bytes);
  double reading = 1e9, computing = 1e9;
  for (int repeat = 0; repeat < REPEATS; repeat++) {
    double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    read_share(data, bytes / sizeof(Vec));
    double middle = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    multiply_and_add();
    double end = omp_get_wtime();
    if (middle - start < reading) reading = middle - start;
    if (end - middle < computing) computing = end - middle;
  }
  printf("%f %f\n", bytes / reading, 2.0 * (sizeof(Vec) / sizeof(float)) * threads * CHAINS * STEPS / computing);
}
