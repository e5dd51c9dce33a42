#include <arm_neon.h>

#include "../kernels/prelude.h"

namespace paddock {
namespace {

using Floats = float32x4_t;
using Ints = int32x4_t;
using Words = uint32x4_t;

constexpr int kLanes = 4, kSliceRows = 4, kSliceVectors = 4, kWeightOffset = 0;

PADDOCK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
PADDOCK_INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
PADDOCK_INLINE Ints to_nearest_ints(Floats x) { return vcvtnq_s32_f32(x); }

template <int kDistance>
PADDOCK_INLINE Floats swap_lanes(Floats v) {
  return kDistance == 1 ? vrev64q_f32(v) : vextq_f32(v, v, 2);
}

PADDOCK_INLINE void store_int8(void* to, Ints v) {
  const int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(v), vmovn_s32(v)));
  __builtin_memcpy(to, &bytes, kLanes);
}

PADDOCK_INLINE void store_int16(void* to, Ints v) {
  vst1_s16(static_cast<int16_t*>(to), vmovn_s32(v));
}

PADDOCK_INLINE Ints look_up(Ints table, Words indices) {
  return (Ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

PADDOCK_INLINE Ints dot_int8(Ints sum, Ints weights, Ints inputs) {
  return vdotq_s32(sum, veorq_s8((int8x16_t)weights, vdupq_n_s8(-128)), (int8x16_t)inputs);
}

// The compiler separates each operand's halves once for the whole slice.
PADDOCK_INLINE Ints dot_int16(Ints sum, Ints a, Ints b) {
  sum = vmlal_s16(sum, vmovn_s32(a), vmovn_s32(b));
  return vmlal_s16(sum, vshrn_n_s32(a, 16), vshrn_n_s32(b, 16));
}

#include "../kernels/all.h"

}  // namespace

extern const Kernels kNeonKernels = kernels_named("neon");

}  // namespace paddock
