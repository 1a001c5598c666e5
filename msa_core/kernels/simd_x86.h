// What simd.h asks for, in AVX2 or AVX-512. Weights are widened to int16, and a lane takes two products at once.
#pragma once

#include <immintrin.h>

constexpr int DEPTH = 2;
using Codes = Ints;
using Inputs = Ints;
typedef int32_t Sum __attribute__((vector_size(4 * LANES)));

#ifdef __AVX512BW__
INLINE Codes load_codes(const void* at) { return (Ints)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)at)); }
INLINE Sum add_products(Sum sum, Inputs inputs, Codes codes) {
#ifdef __AVX512VNNI__
  // With the intrinsic, GCC copies each sum to another register and back.
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(codes));
#else
  sum += (Sum)_mm512_madd_epi16((__m512i)inputs, (__m512i)codes);
  asm("" : "+v"(sum));  // Or the additions are regrouped, into more registers than there are.
#endif
  return sum;
}
INLINE Floats from_int8(const void* at) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)at)));
}
INLINE Floats from_float16(const void* at) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)at)); }
INLINE Floats from_bfloat16(const void* at) {
  return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)at)), 16);
}
INLINE Four add_quarters(Floats x) {
  __m256 half = _mm512_castps512_ps256(x) + _mm512_extractf32x8_ps(x, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}
#define SHUFFLE _mm512_shuffle_ps
#else
INLINE Codes load_codes(const void* at) { return (Ints)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)at)); }
INLINE Sum add_products(Sum sum, Inputs inputs, Codes codes) {
  sum += (Sum)_mm256_madd_epi16((__m256i)inputs, (__m256i)codes);
  asm("" : "+v"(sum));  // Or the additions are regrouped, into more registers than there are.
  return sum;
}
INLINE Floats from_int8(const void* at) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)at)));
}
INLINE Floats from_float16(const void* at) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)at)); }
INLINE Floats from_bfloat16(const void* at) {
  return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)at)), 16);
}
INLINE Four add_quarters(Floats x) { return _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1); }
#define SHUFFLE _mm256_shuffle_ps
#endif

#ifdef __AVX512VNNI__
#define HAS_BYTE_PRODUCTS
// Each lane gains four products, of an unsigned byte and a signed one.
INLINE Sum add_byte_products(Sum sum, Ints unsigned_bytes, Ints signed_bytes) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sum;
}
INLINE Ints magnitudes(Ints bytes) { return (Ints)_mm512_abs_epi8((__m512i)bytes); }
INLINE float largest_lane(Floats x) { return _mm512_reduce_max_ps(x); }
#endif

INLINE Inputs load_inputs(const int16_t* at) {
  Ints inputs = *(const Ints*)at;
  asm("" : "+v"(inputs));  // Or they are loaded again for each product.
  return inputs;
}

INLINE Inputs spread(const int16_t* at) {
  int32_t pair;
  memcpy(&pair, at, 4);
  return Ints{} + pair;
}

INLINE void arrange(int16_t*, Int) {}
INLINE Floats to_floats(Sum sum) { return __builtin_convertvector(sum, Floats); }

INLINE Four totals(Floats a, Floats b, Floats c, Floats d) {
  Floats ab = SHUFFLE(a, b, 0x44) + SHUFFLE(a, b, 0xEE), cd = SHUFFLE(c, d, 0x44) + SHUFFLE(c, d, 0xEE);
  return add_quarters(SHUFFLE(ab, cd, 0x88) + SHUFFLE(ab, cd, 0xDD));
}

// `to` and `size` are multiples of a cache line.
INLINE void stream(const char* from, char* to, Int size) {
  for (Int at = 0; at < size; at += 32)
    _mm256_stream_si256((__m256i*)(to + at), _mm256_loadu_si256((const __m256i*)(from + at)));
}

INLINE void end_streams() { _mm_sfence(); }
INLINE void relax() { _mm_pause(); }
