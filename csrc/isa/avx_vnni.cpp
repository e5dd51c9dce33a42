#include <immintrin.h>

#include "../kernels/prelude.h"

namespace paddock {
namespace {

#include "avx_vectors.h"

constexpr int kSliceRows = 6, kSliceVectors = 2, kWeightOffset = 128;

// Assembly for the reason in avx512_vnni.cpp. Without {vex}, these would be AVX-512's encodings.
PADDOCK_INLINE Ints dot_int8(Ints sum, Ints weights, Ints inputs) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
  return sum;
}

PADDOCK_INLINE Ints dot_int16(Ints sum, Ints a, Ints b) {
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}

#include "../kernels/all.h"

}  // namespace

extern const Kernels kAvxVnniKernels = kernels_named("avx_vnni");

}  // namespace paddock
