// Prints how fast all cores together read memory and multiply-add float32, at the best of a few tries.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

#if defined(__AVX512F__)
#define WIDTH 64
#elif defined(__AVX__)
#define WIDTH 32
#else
#define WIDTH 16
#endif
typedef float Floats __attribute__((vector_size(WIDTH)));
typedef long Longs __attribute__((vector_size(WIDTH)));

enum { kVectors = (1 << 30) / WIDTH, kChains = 12, kTurns = 20000000, kTries = 6 };
volatile double sink;  // keeps the loops from being optimised away

static double bytes_per_second(const Longs* memory) {
  const double start = omp_get_wtime();
#pragma omp parallel
  {
    Longs seen = {0};
#pragma omp for schedule(static)
    for (long i = 0; i < kVectors; i++) seen ^= memory[i];
    for (unsigned lane = 0; lane < WIDTH / sizeof(long); lane++) sink = seen[lane];
  }
  return 1.0 * kVectors * WIDTH / (omp_get_wtime() - start);
}

static double operations_per_second(void) {
  const double start = omp_get_wtime();
#pragma omp parallel
  {
    Floats chains[kChains];
    for (int i = 0; i < kChains; i++) chains[i] = (Floats){sink} + (float)i;
    for (long turn = 0; turn < kTurns; turn++)
#pragma GCC unroll 12
      for (int i = 0; i < kChains; i++) chains[i] = chains[i] * 0.5f + 1.0f;
    for (int i = 0; i < kChains; i++) sink = chains[i][0] + chains[i][WIDTH / sizeof(float) - 1];
  }
  return 2.0 * omp_get_max_threads() * kTurns * kChains * WIDTH / sizeof(float) / (omp_get_wtime() - start);
}

int main(void) {
  Longs* memory = aligned_alloc(4096, sizeof(Longs) * kVectors);
  for (long i = 0; i < kVectors; i++) memory[i] = (Longs){0} + i;  // pages that differ, which a host cannot merge
  double bytes = 0, operations = 0;
  for (int i = 0; i < kTries; i++) {
    const double read = bytes_per_second(memory), computed = operations_per_second();
    bytes = read > bytes ? read : bytes;
    operations = computed > operations ? computed : operations;
  }
  printf("%.1f GB/s, %.0f GFLOP/s\n", bytes / 1e9, operations / 1e9);
}
