// The vector types, and the only code that differs between the builds.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

using Int = int64_t;

#ifdef __AVX512BW__
constexpr int LANES = 16;
// A tile of products fills the registers.
constexpr int TILE_ROWS = 6, TILE_COLUMNS = 4;
#else
constexpr int LANES = 8;
constexpr int TILE_ROWS = 6, TILE_COLUMNS = 2;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint64_t Bits __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef float Four __attribute__((vector_size(16), aligned(1), may_alias));

// widen: 2 * LANES int8 as int16.  add_pairs: each lane gains two products of int16.
// from_*: LANES numbers as floats.  fold: a vector's quarters, or halves, added up.
#ifdef __AVX512BW__
INLINE Ints widen(const void* at) { return (Ints)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)at)); }
INLINE void add_pairs(Ints& sum, Ints a, Ints b) {
#ifdef __AVX512VNNI__
  sum = (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#else
  sum += (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#endif
}
INLINE Floats from_int8(const void* at) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)at)));
}
INLINE Floats from_float16(const void* at) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)at)); }
INLINE Floats from_bfloat16(const void* at) {
  return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)at)), 16);
}
INLINE Four fold(Floats x) {
  __m256 half = _mm512_castps512_ps256(x) + _mm512_extractf32x8_ps(x, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}
#define SHUFFLE _mm512_shuffle_ps
#else
INLINE Ints widen(const void* at) { return (Ints)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)at)); }
INLINE void add_pairs(Ints& sum, Ints a, Ints b) { sum += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE Floats from_int8(const void* at) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)at)));
}
INLINE Floats from_float16(const void* at) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)at)); }
INLINE Floats from_bfloat16(const void* at) {
  return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)at)), 16);
}
INLINE Four fold(Floats x) { return _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1); }
#define SHUFFLE _mm256_shuffle_ps
#endif

INLINE Floats from_ints(Ints x) { return __builtin_convertvector(x, Floats); }

// The sum of each of four vectors.
INLINE Four totals(Floats a, Floats b, Floats c, Floats d) {
  Floats ab = SHUFFLE(a, b, 0x44) + SHUFFLE(a, b, 0xEE), cd = SHUFFLE(c, d, 0x44) + SHUFFLE(c, d, 0xEE);
  return fold(SHUFFLE(ab, cd, 0x88) + SHUFFLE(ab, cd, 0xDD));
}

// Within 2e-7 of e^x, relatively, for x between -87 and 87, where it is clamped. Unlike libm's, it vectorises.
INLINE float exponential(float x) {
  x = x < -87.f ? -87.f : x > 87.f ? 87.f : x;
  float n = __builtin_rintf(x * 1.44269504f), r = x - n * 0.693359375f + n * 2.12194440e-4f, power;
  int32_t bits = ((int32_t)n + 127) << 23;
  memcpy(&power, &bits, 4);
  return power * (1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720)))))));
}

// Working memory, aligned to a cache line, that is kept from call to call. Its content isn't.
template <class T>
class Scratch {
  std::vector<T> storage;

 public:
  T* take(Int count) {
    if ((Int)storage.size() < count + 64) storage.resize(count + 64);
    return (T*)(((uintptr_t)storage.data() + 63) & ~(uintptr_t)63);
  }
};
