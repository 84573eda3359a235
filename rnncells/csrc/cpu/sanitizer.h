// Included before every source file in the sanitized build only.
//
// GCC's AddressSanitizer does not check masked loads and stores, with which the engine ends every
// row. These macros first read the last byte of each with an ordinary, checked load.
#pragma once

#define RNNCELLS_SANITIZE

#if defined(__AVX2__)
#include <immintrin.h>

namespace rnncells {

template <class T>
T* checked(T* start, unsigned long long mask, int lane_bytes) {
  if (mask) (void)reinterpret_cast<const volatile char*>(start)[(64 - __builtin_clzll(mask)) * lane_bytes - 1];
  return start;
}

}  // namespace rnncells

#define _mm256_maskload_ps(p, m) _mm256_maskload_ps(rnncells::checked(p, _mm256_movemask_ps((__m256)(m)), 4), m)
#define _mm256_maskz_loadu_epi16(m, p) _mm256_maskz_loadu_epi16(m, rnncells::checked(p, m, 2))
#define _mm512_maskz_loadu_epi8(m, p) _mm512_maskz_loadu_epi8(m, rnncells::checked(p, m, 1))
#define _mm512_maskz_loadu_epi16(m, p) _mm512_maskz_loadu_epi16(m, rnncells::checked(p, m, 2))
#define _mm512_maskz_loadu_ps(m, p) _mm512_maskz_loadu_ps(m, rnncells::checked(p, m, 4))
#define _mm512_maskz_loadu_pd(m, p) _mm512_maskz_loadu_pd(m, rnncells::checked(p, m, 8))
#define _mm256_mask_storeu_epi16(p, m, x) _mm256_mask_storeu_epi16(rnncells::checked(p, m, 2), m, x)
#define _mm512_mask_storeu_ps(p, m, x) _mm512_mask_storeu_ps(rnncells::checked(p, m, 4), m, x)
#define _mm512_mask_storeu_pd(p, m, x) _mm512_mask_storeu_pd(rnncells::checked(p, m, 8), m, x)
#endif
