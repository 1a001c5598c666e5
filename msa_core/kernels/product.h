// Rows of inputs, rounded to 16 bits, times a Matrix.
//
// Inputs get 16 bits because a few of their channels are a thousand times the rest. Sums are exact integers, and
// become floats in one fixed order, so a row's result doesn't depend on the batch or the threads.
#pragma once

#include "matrix.h"

// int32 holds the sum of so many groups' products with int8.
constexpr Int GROUPS_PER_SUM = 16;
// How far ahead of its reading a thread asks for weights.
constexpr Int FETCH_BYTES = 8192;

// They lie as [tile][group][TILE_ROWS][GROUP], so that a tile reads them in order.
struct Rows {
  int16_t* codes;
  float* sums;  // of each row's codes in each group, laid out alike
  float* scales;
  Int groups;

  static Int room_for(Int count) { return (count + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS; }
  Int place(Int row, Int group) const { return (row / TILE_ROWS * groups + group) * TILE_ROWS + row % TILE_ROWS; }

  void set(Int row, const float* x, Int length) const {
    float largest = largest_of(x, length), factor = LARGEST_INPUT / largest;
    Int whole = length / GROUP, at = place(row, 0);
    for (Int group = 0; group < whole; group++, at += TILE_ROWS)
      sums[at] = round_inputs(x + group * GROUP, GROUP, factor, codes + at * GROUP, GROUP);
    if (whole < groups) sums[at] = round_inputs(x + whole * GROUP, length % GROUP, factor, codes + at * GROUP, GROUP);
    scales[row] = largest / LARGEST_INPUT;
  }
};

// M rows by N vectors of a block's outputs, from `lane` on. It adds to `out`, which is [M][BLOCK].
template <int M, int N>
INLINE void tile_of_bytes(const int16_t* x, const int8_t* block, int lane, Int groups, float* out) {
  const int8_t* w = block + lane * DEPTH;
  for (Int first = 0; first < groups; first += GROUPS_PER_SUM) {
    Sum sums[M][N];
    clear(sums);
    for (Int group = first; group < std::min(groups, first + GROUPS_PER_SUM); group++, x += TILE_ROWS * GROUP)
#pragma GCC unroll 2
      for (int k = 0; k < GROUP; k += DEPTH, w += BLOCK * DEPTH) {
        UNROLL for (int line = 0; line < BLOCK * DEPTH; line += 64) __builtin_prefetch(w + FETCH_BYTES + line, 0, 2);
        Codes codes[N];
        UNROLL for (int n = 0; n < N; n++) codes[n] = load_codes(w + n * LANES * DEPTH);
        UNROLL for (int m = 0; m < M; m++) {
          Inputs inputs = spread(x + m * GROUP + k);
          UNROLL for (int n = 0; n < N; n++) sums[m][n] = add_products(sums[m][n], inputs, codes[n]);
        }
      }
    UNROLL for (int m = 0; m < M; m++)
      UNROLL for (int n = 0; n < N; n++) *(Floats*)(out + m * BLOCK + lane + n * LANES) += to_floats(sums[m][n]);
  }
}

template <int M, int N>
INLINE void tile_of_nibbles(const int16_t* x, const float* x_sums, const int8_t* w, int lane, Int groups, float* out) {
  for (Int group = 0; group < groups; group++, x += TILE_ROWS * GROUP, x_sums += TILE_ROWS, w += group_bytes(4)) {
    UNROLL for (int line = 0; line < group_bytes(4); line += 64) __builtin_prefetch(w + FETCH_BYTES + line, 0, 2);
    Sum sums[M][N];
    clear(sums);
    UNROLL for (int k = 0; k < GROUP; k += DEPTH) {
      const Ints* packed = (const Ints*)(w + 2 * BLOCK + 4 * (k / 8 * BLOCK + lane));
      Codes codes[N];
      UNROLL for (int n = 0; n < N; n++) codes[n] = nibbles(packed[n], k % 8 / DEPTH);
      UNROLL for (int m = 0; m < M; m++) {
        Inputs inputs = spread(x + m * GROUP + k);
        UNROLL for (int n = 0; n < N; n++) sums[m][n] = add_products(sums[m][n], inputs, codes[n]);
      }
    }
    UNROLL for (int n = 0; n < N; n++) {
      Floats step = from_int8(w + lane + n * LANES);
      Floats zero = MIDDLE_CODE + from_int8(w + BLOCK + lane + n * LANES) * SHIFT_UNIT;
      UNROLL for (int m = 0; m < M; m++)
        *(Floats*)(out + m * BLOCK + lane + n * LANES) += (to_floats(sums[m][n]) - zero * x_sums[m]) * step;
    }
  }
}

// `count` rows from `row` on, by a whole block.
template <int M = TILE_ROWS>
static void tiles(int count, const Rows& x, Int row, const Matrix& matrix, Int block, float* __restrict out) {
  if constexpr (M > 1)
    if (count < M) return tiles<M - 1>(count, x, row, matrix, block, out);
  constexpr int WHOLE = BLOCK / LANES, N = M * WHOLE <= TILE_ROWS * TILE_VECTORS * 2 / 3 ? WHOLE : TILE_VECTORS;
  const int16_t* codes = x.codes + x.place(row, 0) * GROUP;
  const float* sums = x.sums + x.place(row, 0);
  for (int lane = 0; lane < BLOCK; lane += N * LANES)
    if (matrix.bits == 8)
      tile_of_bytes<M, N>(codes, matrix.group(block, 0), lane, x.groups, out);
    else
      tile_of_nibbles<M, N>(codes, sums, matrix.group(block, 0), lane, x.groups, out);
}

// `count` rows by one block. It writes or adds the result to `out`, which is [count, outputs].
template <bool ADD>
static void multiply(const Rows& x, Int count, const Matrix& matrix, Int block, float* out) {
  Int first = block * BLOCK, outputs = std::min<Int>(BLOCK, matrix.outputs - first);
  for (Int row = 0; row < count; row += TILE_ROWS) {
    int rows = std::min<Int>(TILE_ROWS, count - row);
    alignas(64) float products[TILE_ROWS][BLOCK];
    std::fill_n(products[0], rows * BLOCK, 0);
    tiles(rows, x, row, matrix, block, products[0]);
    for (int m = 0; m < rows; m++) {
      float* at = out + (row + m) * matrix.outputs + first;
      for (int n = 0; n < BLOCK; n++) products[m][n] *= matrix.scales[first + n] * x.scales[row + m];
      for (int n = 0; matrix.bias && n < BLOCK; n++) products[m][n] += matrix.bias[first + n];
#pragma omp simd
      for (int n = 0; n < outputs; n++) at[n] = ADD ? at[n] + products[m][n] : products[m][n];
    }
  }
}
