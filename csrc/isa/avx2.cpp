#include <immintrin.h>

#include "../kernels/prelude.h"

namespace paddock {
namespace {

#include "avx_vectors.h"

constexpr int kSliceRows = 4, kSliceVectors = 2, kWeightOffset = 0;

// The addition is assembly so that GCC neither copies the sum nor spills products.
PADDOCK_INLINE Ints dot_int16(Ints sum, Ints a, Ints b) {
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
  return sum;
}

// `maddubs` saturates at 16 bits. Moving the weights' signs to the inputs keeps each pair of
// products below that.
PADDOCK_INLINE Ints dot_int8(Ints sum, Ints weights, Ints inputs) {
  const __m256i centred = _mm256_xor_si256((__m256i)weights, _mm256_set1_epi8(-128));
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8((__m256i)inputs, centred));
  return dot_int16(sum, (Ints)pairs, (Ints)_mm256_set1_epi16(1));
}

#include "../kernels/all.h"

}  // namespace

extern const Kernels kAvx2Kernels = kernels_named("avx2");
extern const Kernels kAvx2WinogradKernels = kernels_named<Winograd>("avx2_winograd");

}  // namespace paddock
