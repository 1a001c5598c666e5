// Rows of int16 times rows of int8, each with a scale. Both a model's weights and a bank's keys are such a matrix.
//
// Activations get 16 bits because a few of their channels are a thousand times the rest. It costs little:
// without VNNI, multiplying bytes takes three instructions where multiplying words takes two.
#pragma once

#include "simd.h"

// The matrix's rows that are multiplied together.
constexpr int BLOCK = 16;

struct Matrix {
  const int8_t* codes;  // [rows, width], where the width is padded with zeros to a multiple of 32
  const float* scales;
  const float* bias;  // or null
  Int rows, width;
};

struct Rows {
  int16_t* codes;
  float* scales;
  Int count, width;

  // Rounds `length` floats into a row.
  void set(Int row, const float* x, Int length) const {
    float largest = 1e-30f, poison = 0;
#pragma omp simd reduction(max : largest) reduction(+ : poison)
    for (Int i = 0; i < length; i++) {
      largest = std::max(largest, std::fabs(x[i]));
      poison += x[i] * 0;  // NaN if any isn't finite, which the products must then show.
    }
    // A lane of int32 sums up to an eighth of a row's products.
    float limit = std::min<Int>(32767, INT32_MAX / (127 * width / 8)), inverse = limit / largest;
    int16_t* out = codes + row * width;
#pragma omp simd
    for (Int i = 0; i < length; i++) out[i] = (int16_t)(int32_t)__builtin_rintf(x[i] * inverse);
    std::fill(out + length, out + width, 0);
    scales[row] = largest / limit + poison;
  }
};

// M rows of activations by N of the matrix. With FETCH it also asks for as many bytes as those have, from `ahead`.
template <int M, int N, bool FETCH>
INLINE void tile(const int16_t* x, const int8_t* const* w, Int width, const int8_t* ahead, float* out) {
  Ints sums[M * N + 2] = {};
  for (Int k = 0; k < width; k += 2 * LANES) {
    UNROLL for (int at = 0; at < FETCH * N * 2 * LANES; at += 64) __builtin_prefetch(ahead + N * k + at, 0, 2);
    Ints weights[N];
    UNROLL for (int n = 0; n < N; n++) weights[n] = widen(w[n] + k);
    UNROLL for (int m = 0; m < M; m++) {
      Ints row = *(const Ints*)(x + m * width + k);
      asm("" : "+v"(row));  // Or it is loaded again for each product.
      UNROLL for (int n = 0; n < N; n++) add_pairs(sums[m * N + n], row, weights[n]);
    }
  }
  UNROLL for (int i = 0; i < M * N; i += 4) {
    Four four = totals(from_ints(sums[i]), from_ints(sums[i + 1]), from_ints(sums[i + 2]), from_ints(sums[i + 3]));
    UNROLL for (int j = 0; j < 4; j += N) memcpy(out + (i + j) / N * BLOCK, (float*)&four + j, 4 * N);
  }
}

template <bool FETCH, int M = TILE_ROWS>
static void tiles(int count, const int16_t* x, const int8_t* const* w, Int width, const int8_t* ahead, float* out) {
  if constexpr (M > 1)
    if (count < M) return tiles<FETCH, M - 1>(count, x, w, width, ahead, out);
  constexpr int N = M <= 2 ? 4 : TILE_COLUMNS;
  for (int n = 0; n < BLOCK; n += N) tile<M, N, FETCH>(x, w + n, width, ahead + n * width, out + n);
}

// Every row of `x` by the matrix's block that starts at `first`. Calls sink(row, products, how many of them).
// With `chosen`, the matrix is only those of its rows.
template <class Sink>
INLINE void multiply(const Rows& x, const Matrix& matrix, Int first, Sink sink, const int32_t* chosen = nullptr) {
  int count = std::min<Int>(BLOCK, matrix.rows - first);
  const int8_t* w[BLOCK];
  alignas(64) float scales[BLOCK], out[TILE_ROWS + 1][BLOCK];
  for (int n = 0; n < BLOCK; n++) {
    Int row = first + std::min(n, count - 1);
    if (chosen) row = chosen[row];
    w[n] = matrix.codes + row * matrix.width;
    for (Int at = 0; chosen && at < matrix.width; at += 64) __builtin_prefetch(w[n] + at);
    scales[n] = matrix.scales[row];
  }
  for (Int row = 0; row < x.count; row += TILE_ROWS) {
    int rows = std::min<Int>(TILE_ROWS, x.count - row);
    (row || chosen ? tiles<false> : tiles<true>)(rows, x.codes + row * x.width, w, x.width, w[0] + BLOCK * x.width, out[0]);
    for (int m = 0; m < rows; m++) {
      for (int n = 0; n < BLOCK; n++) out[m][n] *= scales[n] * x.scales[row + m];
      sink(row + m, out[m], count);
    }
  }
}
