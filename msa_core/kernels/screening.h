// A first look at a bank's keys with a query rounded to 8 bits, where bytes multiply twice as fast as words.
//
// It bounds each key's best product with any of the query's rows. Only the keys that may matter are then scored finely.
#pragma once

#include "keys.h"

#ifdef HAS_BYTE_PRODUCTS
// A block of keys, with what a screen needs to know of each.
struct KeyBlock {
  const int8_t* codes[BLOCK];
  alignas(64) float scales[BLOCK], sums[BLOCK], lengths[BLOCK];

  // Past the last key, that one repeats. The width is a multiple of a vector's bytes.
  KeyBlock(const Keys& keys, Int first) {
    for (int n = 0; n < BLOCK; n += 4) {
      Floats sum[4], squares[4];
      UNROLL for (int j = 0; j < 4; j++) {
        Int row = std::min<Int>(first + n + j, keys.rows - 1);
        codes[n + j] = keys.codes + row * keys.width;
        scales[n + j] = keys.scales[row];
        Sum plain = {}, squared = {};
        for (Int k = 0; k < keys.width; k += 4 * LANES) {
          Ints bytes = *(const Ints*)(codes[n + j] + k);
          plain = add_byte_products(plain, Ints{} + 0x01010101, bytes);
          squared = add_byte_products(squared, magnitudes(bytes), magnitudes(bytes));
        }
        sum[j] = to_floats(plain), squares[j] = to_floats(squared);
      }
      *(Four*)(sums + n) = totals(sum[0], sum[1], sum[2], sum[3]);
      *(Four*)(lengths + n) = totals(squares[0], squares[1], squares[2], squares[3]);
    }
    for (int n = 0; n < BLOCK; n++) lengths[n] = std::sqrt(lengths[n]) * scales[n];
  }
};

// One query, with a row in each lane.
class Screen {
  static constexpr int VECTORS = 2, ROWS = VECTORS * LANES, KEYS = 8, OFFSET = 128;
  struct alignas(64) Step {
    uint8_t codes[ROWS][4];
  };
  Int width;
  std::vector<Step> steps;    // [groups of ROWS rows][width / 4], each code with OFFSET added
  std::vector<float> scales;  // by row. The last row repeats to a whole group

 public:
  // No product with a key of length 1 has been changed by more than this.
  float error = 0;

  Screen(const float* rows, Int count, Int length, Int width) : width(width), scales((count + ROWS - 1) / ROWS * ROWS) {
    steps.resize(scales.size() / ROWS * width / 4);
    std::vector<uint8_t> codes(width, OFFSET);
    for (size_t row = 0; row < scales.size(); row++) {
      const float* x = rows + std::min<Int>(row, count - 1) * length;
      float scale = scales[row] = largest_of(x, length) / 127, squares = 0;
      uint8_t* __restrict rounded = codes.data();
#pragma omp simd reduction(+ : squares)
      for (Int i = 0; i < length; i++) {
        float code = __builtin_rintf(x[i] / scale);
        rounded[i] = (int32_t)code + OFFSET;
        squares += (x[i] - code * scale) * (x[i] - code * scale);
      }
      error = std::max(std::sqrt(squares), error);
      for (Int k = 0; k < width; k += 4) memcpy(steps[(row / ROWS * width + k) / 4].codes[row % ROWS], rounded + k, 4);
    }
  }

  // Each key's best product with a rounded row. Meanwhile it fetches the next block.
  void estimate(const KeyBlock& block, float* out) const {
    std::fill_n(out, BLOCK, -INFINITY);
    for (size_t row = 0; row < scales.size(); row += ROWS)
      for (int first = 0; first < BLOCK; first += KEYS) {
        const Step* step = &steps[row / ROWS * width / 4];
        const int8_t* ahead = block.codes[first] + BLOCK * width;
        Sum sums[KEYS][VECTORS];
        clear(sums);
        for (Int k = 0; k < width; k += 4, step++) {
          __builtin_prefetch(ahead + KEYS * k, 0, 2);
          UNROLL for (int n = 0; n < KEYS; n++) {
            Ints key = spread((const int16_t*)(block.codes[first + n] + k));
            UNROLL for (int v = 0; v < VECTORS; v++)
              sums[n][v] = add_byte_products(sums[n][v], ((const Ints*)step)[v], key);
          }
        }
        UNROLL for (int n = 0; n < KEYS; n++) {
          Floats best = Floats{} - INFINITY;
          UNROLL for (int v = 0; v < VECTORS; v++) {
            Sum without_offset = sums[n][v] - OFFSET * (int32_t)block.sums[first + n];
            Floats products = to_floats(without_offset) * ((const Floats*)&scales[row])[v];
            best = products > best ? products : best;
          }
          out[first + n] = std::max(out[first + n], largest_lane(best) * block.scales[first + n]);
        }
      }
  }
};
#endif
