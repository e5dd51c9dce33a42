// GCC 12 warns about its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "../kernels/prelude.h"

namespace paddock {
namespace {

#include "avx512_vectors.h"

constexpr int kWeightOffset = 128;

// Assembly, because GCC copies the sum to another register and back around these intrinsics,
// which halves the rate.
PADDOCK_INLINE Ints dot_int8(Ints sum, Ints weights, Ints inputs) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
}

PADDOCK_INLINE Ints dot_int16(Ints sum, Ints a, Ints b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

#include "../kernels/all.h"

#ifdef PADDOCK_AMX
#include "../kernels/amx/all.h"

// Assembly, because GCC's intrinsics do not tell it that they touch memory.
struct Amx {
  static PADDOCK_INLINE void configure(const TileShapes& shapes) {
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }
  static PADDOCK_INLINE void release() { asm volatile("tilerelease"); }

  template <int kTile>
  static PADDOCK_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }

  template <int kTile>
  static PADDOCK_INLINE void load(const void* from, size_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(kTile), "r"(from), "r"(stride) : "memory");
  }

  template <int kTile>
  static PADDOCK_INLINE void store(void* to, size_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(kTile), "r"(to), "r"(stride) : "memory");
  }

  template <Cells kCells, int kSums, int kLeft, int kRight>
  static PADDOCK_INLINE void dot() {
#define PADDOCK_DOT(cells, instruction) \
  if constexpr (kCells == cells)        \
  asm volatile(instruction " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight))
    PADDOCK_DOT(Cells::kSigned, "tdpbssd");
    PADDOCK_DOT(Cells::kSignedByUnsigned, "tdpbsud");
    PADDOCK_DOT(Cells::kUnsignedBySigned, "tdpbusd");
    PADDOCK_DOT(Cells::kUnsigned, "tdpbuud");
    PADDOCK_DOT(Cells::kBf16, "tdpbf16ps");
#undef PADDOCK_DOT
  }
};
#endif

}  // namespace

extern const Kernels kAvx512VnniKernels = kernels_named("avx512_vnni");
#ifdef PADDOCK_AMX
static_assert(kWeightOffset == 128, "rows that are packed for the tiles must suit the vectors too");
extern const Kernels kAmxKernels = with_tiles<Amx, kTileRows + 1>(kernels_named("amx"));
#endif

}  // namespace paddock
