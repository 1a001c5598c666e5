// The vector types and operations. With the headers that it picks from, it is the only code that differs by build.
//
// Each of those defines:
//   DEPTH                so many products go into a lane at once
//   Codes, load_codes    DEPTH weights of int8 for each lane, ready to be multiplied
//   Inputs, load_inputs  DEPTH inputs of 16 bits for each lane. `spread` gives all lanes the same ones
//   arrange              turns int16 into the form that those two read
//   Sum, add_products    integer sums of products, which `to_floats` reads
//   from_*               LANES numbers as floats
//   totals               the sum of each of four vectors
//   stream, end_streams  a copy past the caches
//   relax                a pause in a loop that waits
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

using Int = int64_t;

// A tile of sums fills the registers: of a layer's weights, and of a bank's keys.
#if defined(__AVX512BW__)
constexpr int LANES = 16, TILE_ROWS = 12, TILE_VECTORS = 2, SCAN_ROWS = 6, SCAN_KEYS = 4;
#elif defined(__AVX2__)
constexpr int LANES = 8, TILE_ROWS = 6, TILE_VECTORS = 2, SCAN_ROWS = 6, SCAN_KEYS = 2;
#else
constexpr int LANES = 4, TILE_ROWS = 3, TILE_VECTORS = 4, SCAN_ROWS = 3, SCAN_KEYS = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint64_t Bits __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef float Four __attribute__((vector_size(16), aligned(1), may_alias));

#ifdef __AVX2__
#include "simd_x86.h"
#else
#include "simd_neon.h"
#endif

// The largest input. Both of its bytes fit int8, as NEON needs.
constexpr int LARGEST_INPUT = 127 * 256;

// A lane of 32 bits holds eight weights of 4. These are the DEPTH of them that are multiplied at that step.
INLINE Codes nibbles(Ints packed, int step) { return (packed >> 4 * step) & (DEPTH == 2 ? 0x000F000F : 0x0F0F0F0F); }

// One by one, or GCC would keep them in memory.
template <int M, int N>
INLINE void clear(Sum (&sums)[M][N]) {
  UNROLL for (int i = 0; i < M * N; i++) sums[i / N][i % N] = Sum{};
}

// The largest magnitude. It is NaN if any number isn't finite, which the products must then show.
INLINE float largest_of(const float* x, Int length) {
  float largest = 1e-30f, poison = 0;
#pragma omp simd reduction(max : largest) reduction(+ : poison)
  for (Int i = 0; i < length; i++) {
    float size = std::fabs(x[i]);
    largest = size > largest ? size : largest;
    poison += x[i] * 0;
  }
  return largest + poison;
}

// Rounds `length` floats, times `factor`, to `width` inputs, of which the rest are zeros. Returns their sum.
INLINE Int round_inputs(const float* x, Int length, float factor, int16_t* out, Int width) {
  int32_t sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Int i = 0; i < length; i++) {
    int32_t code = __builtin_rintf(x[i] * factor);
    out[i] = code;
    sum += code;
  }
  std::fill(out + length, out + width, 0);
  arrange(out, width);
  return sum;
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
