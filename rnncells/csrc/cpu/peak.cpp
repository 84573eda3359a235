// Nothing but multiply-adds in registers. bench/limits.py builds it, to measure the processor's peak.
#include "simd.h"

using namespace rnncells;

// Gives the number of floating-point operations that it did.
extern "C" double multiply_add(int threads, Index rounds, Real factor) {
  constexpr int kSums = 12;  // enough to hide the latency of two pipes
  double operations = 0;
#pragma omp parallel num_threads(threads) reduction(+ : operations)
  {
    Vec sums[kSums];
    for (int i = 0; i < kSums; ++i) sums[i] = splat(factor + i) + __builtin_convertvector(kLaneNumbers, Vec);
    for (Index round = 0; round < rounds; ++round) {
      RNNCELLS_UNROLL
      for (Vec& sum : sums) sum = sum * factor + factor;
    }
    Real total = 0;
    for (const Vec& sum : sums)
      for (Index lane = 0; lane < kLanes; ++lane) total += sum[lane];
    operations += total == total ? 2.0 * kSums * kLanes * rounds : 0;  // uses the sums, or they would be optimized away
  }
  return operations;
}
