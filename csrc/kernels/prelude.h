// The kernels are written once. Each file in isa/ includes this one, defines the names below in
// an unnamed namespace, and then includes all.h there.
//
//   Floats, Ints, Words        vectors of `kLanes` floats, int32 and uint32
//   kSliceRows, kSliceVectors  the sums that fit the registers
//   multiply_add(a, b, c)      a * b + c
//   maximum(a, b)              NaN where b is NaN
//   swap_lanes<d>(v)           lane i of the result is lane i ^ d
//   to_nearest_ints, store_int8, store_int16
//   look_up(table, v)          each byte of v picks one of 16, which repeat to fill the table
//   dot_int16(sum, a, b)       adds each lane's two products
//   dot_int8(sum, w, x)        adds each lane's four products of (w - 128 + kWeightOffset) and x,
//                              w being unsigned and x signed
//
// These files call nothing in the standard library: the linker keeps one copy of an inline
// function, and it might keep the one with instructions that this processor lacks.
#pragma once

#include <type_traits>

#include "../kernels.h"

#define PADDOCK_INLINE inline __attribute__((always_inline))
#define PADDOCK_NOINLINE __attribute__((noinline))
#define PADDOCK_UNROLL _Pragma("GCC unroll 16")
