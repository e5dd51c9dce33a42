#include "../kernels/prelude.h"

namespace paddock {
namespace {

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));
using Shorts = int16_t __attribute__((vector_size(16)));
using Halves = uint16_t __attribute__((vector_size(16)));
using Bytes = uint8_t __attribute__((vector_size(16)));

constexpr int kLanes = 4, kSliceRows = 4, kSliceVectors = 2, kWeightOffset = 0;

PADDOCK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
PADDOCK_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

// The addition leaves the rounded value in the low bits.
PADDOCK_INLINE Ints to_nearest_ints(Floats x) {
  return (Ints)((Words)(x + 0x1.8p23f) - 0x4b400000);
}

template <int kDistance>
PADDOCK_INLINE Floats swap_lanes(Floats v) {
  return Floats{v[0 ^ kDistance], v[1 ^ kDistance], v[2 ^ kDistance], v[3 ^ kDistance]};
}

PADDOCK_INLINE void store_int8(void* to, Ints v) {
  for (int i = 0; i < kLanes; ++i) static_cast<int8_t*>(to)[i] = int8_t(v[i]);
}

PADDOCK_INLINE void store_int16(void* to, Ints v) {
  for (int i = 0; i < kLanes; ++i) static_cast<int16_t*>(to)[i] = int16_t(v[i]);
}

PADDOCK_INLINE Ints look_up(Ints table, Words indices) {
  Bytes picked = (Bytes)indices;
  PADDOCK_UNROLL for (int i = 0; i < 16; ++i) picked[i] = ((Bytes)table)[picked[i]];
  return (Ints)picked;
}

PADDOCK_INLINE Ints low_halves(Ints v) { return (Ints)((Words)v << 16) >> 16; }

PADDOCK_INLINE Ints dot_int16(Ints sum, Ints a, Ints b) {
  return (Ints)((Words)sum + (Words)(low_halves(a) * low_halves(b)) +
                (Words)((a >> 16) * (b >> 16)));
}

// Two products of int8 values fit 16 bits.
PADDOCK_INLINE Ints dot_int8(Ints sum, Ints weights, Ints inputs) {
  const auto low_bytes = [](Shorts v) { return (Shorts)((Halves)v << 8) >> 8; };
  const Shorts w = (Shorts)((Words)weights ^ 0x80808080), x = (Shorts)inputs;
  const Ints pairs = (Ints)(low_bytes(w) * low_bytes(x) + (w >> 8) * (x >> 8));
  return sum + low_halves(pairs) + (pairs >> 16);
}

#include "../kernels/all.h"

#ifdef PADDOCK_EMULATED_AMX
#include "../kernels/amx/all.h"
#include "../tests/emulated_amx.h"
#endif

}  // namespace

extern const Kernels kPortableKernels = kernels_named("portable");
#ifdef PADDOCK_EMULATED_AMX
extern const Kernels kEmulatedAmxKernels =
    with_tiles<EmulatedAmx, 1>(kernels_named("emulated amx"));
#endif

}  // namespace paddock
