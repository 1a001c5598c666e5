// A query's rows, rounded to 16 bits, times a bank's keys: rows of int8, each with a scale.
#pragma once

#include "simd.h"

// The keys that are multiplied together.
constexpr int BLOCK = 16;

struct Keys {
  const int8_t* codes;  // [rows, width], where the width is padded with zeros to a multiple of 32
  const float* scales;
  Int rows, width;
};

struct QueryRows {
  int16_t* codes;
  float* scales;
  Int count, width;

  void set(Int row, const float* x, Int length) const {
    // A lane of int32 sums up to an eighth of a row's products.
    float largest = largest_of(x, length), limit = std::min<Int>(LARGEST_INPUT, INT32_MAX / (127 * width / 8));
    round_inputs(x, length, limit / largest, codes + row * width, width);
    scales[row] = largest / limit;
  }
};

// M rows by N keys. With FETCH it also asks for as many bytes as those have, from `ahead`.
template <int M, int N, bool FETCH>
INLINE void tile(const int16_t* x, const int8_t* const* w, Int width, const int8_t* ahead, float* out) {
  Sum sums[M][N];
  clear(sums);
  for (Int k = 0; k < width; k += DEPTH * LANES) {
    UNROLL for (int at = 0; at < FETCH * N * DEPTH * LANES; at += 64) __builtin_prefetch(ahead + N * k + at, 0, 2);
    Codes codes[N];
    UNROLL for (int n = 0; n < N; n++) codes[n] = load_codes(w[n] + k);
    UNROLL for (int m = 0; m < M; m++) {
      Inputs row = load_inputs(x + m * width + k);
      UNROLL for (int n = 0; n < N; n++) sums[m][n] = add_products(sums[m][n], row, codes[n]);
    }
  }
  UNROLL for (int i = 0; i < M * N; i += 4) {
    Floats lanes[4];
    UNROLL for (int j = 0; j < 4; j++) lanes[j] = i + j < M * N ? to_floats(sums[(i + j) / N][(i + j) % N]) : Floats{};
    Four four = totals(lanes[0], lanes[1], lanes[2], lanes[3]);
    UNROLL for (int j = 0; j < 4; j += N) memcpy(out + (i + j) / N * BLOCK, (float*)&four + j, 4 * N);
  }
}

template <bool FETCH, int M = SCAN_ROWS>
static void tiles(int count, const int16_t* x, const int8_t* const* w, Int width, const int8_t* ahead, float* out) {
  if constexpr (M > 1)
    if (count < M) return tiles<FETCH, M - 1>(count, x, w, width, ahead, out);
  constexpr int N = M <= 2 ? 4 : SCAN_KEYS;
  for (int n = 0; n < BLOCK; n += N) tile<M, N, FETCH>(x, w + n, width, ahead + n * width, out + n);
}

// Every row of `x` by the block of keys that starts at `first`. Calls sink(row, products, how many of them).
// With `chosen`, the keys are only those.
template <class Sink>
INLINE void multiply(const QueryRows& x, const Keys& keys, Int first, Sink sink, const int32_t* chosen = nullptr) {
  int count = std::min<Int>(BLOCK, keys.rows - first);
  const int8_t* w[BLOCK];
  alignas(64) float scales[BLOCK], out[SCAN_ROWS + 1][BLOCK];
  for (int n = 0; n < BLOCK; n++) {
    Int row = first + std::min(n, count - 1);
    if (chosen) row = chosen[row];
    w[n] = keys.codes + row * keys.width;
    for (Int at = 0; chosen && at < keys.width; at += 64) __builtin_prefetch(w[n] + at);
    scales[n] = keys.scales[row];
  }
  for (Int row = 0; row < x.count; row += SCAN_ROWS) {
    int rows = std::min<Int>(SCAN_ROWS, x.count - row);
    auto run = row || chosen ? tiles<false> : tiles<true>;
    run(rows, x.codes + row * x.width, w, x.width, w[0] + BLOCK * x.width, out[0]);
    for (int m = 0; m < rows; m++) {
      for (int n = 0; n < BLOCK; n++) out[m][n] *= scales[n] * x.scales[row + m];
      sink(row + m, out[m], count);
    }
  }
}
