// What avx2.cpp and avx_vnni.cpp share: all but the dot products.

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));

constexpr int kLanes = 8;

PADDOCK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}
PADDOCK_INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
PADDOCK_INLINE Ints to_nearest_ints(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }

template <int kDistance>
PADDOCK_INLINE Floats swap_lanes(Floats v) {
  if constexpr (kDistance == 1) return _mm256_permute_ps(v, 0b10110001);
  if constexpr (kDistance == 2) return _mm256_permute_ps(v, 0b01001110);
  return _mm256_permute2f128_ps(v, v, 1);
}

PADDOCK_INLINE __m128i narrow(Ints v) {
  return _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v),
                         _mm256_extracti128_si256((__m256i)v, 1));
}

PADDOCK_INLINE void store_int8(void* to, Ints v) {
  _mm_storel_epi64(static_cast<__m128i*>(to), _mm_packs_epi16(narrow(v), narrow(v)));
}

PADDOCK_INLINE void store_int16(void* to, Ints v) {
  _mm_storeu_si128(static_cast<__m128i*>(to), narrow(v));
}

PADDOCK_INLINE Ints look_up(Ints table, Words indices) {
  return (Ints)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}
