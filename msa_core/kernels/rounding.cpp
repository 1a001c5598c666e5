// Rounds a linear layer's weights into a Matrix. For 8 bits, quantization.py has the same in PyTorch.
#include "matrix.h"

enum Stored { FLOAT32, FLOAT16, BFLOAT16 };

// A group's range is tried at so many widths, from all of it down. Clipping its ends makes the steps finer.
constexpr int WIDTHS = 4;
constexpr float NARROWING = 0.04f;

static void read_row(const char* row, Int stored, Int length, float* out) {
  if (stored == FLOAT32) return (void)memcpy(out, row, 4 * length);
  auto widen = stored == FLOAT16 ? from_float16 : from_bfloat16;
  Int whole = length - length % LANES;
  for (Int i = 0; i < whole; i += LANES) *(Floats*)(out + i) = widen(row + 2 * i);
  uint16_t rest[LANES] = {};
  memcpy(rest, row + 2 * whole, 2 * (length - whole));
  *(Floats*)(out + whole) = widen(rest);
}

// `codes` has the row's own, in order.
static void place_bytes(const Matrix& matrix, Int output, const int8_t* codes) {
  int8_t* lane = matrix.group(output / BLOCK, 0) + output % BLOCK * DEPTH;
  for (Int i = 0; i < matrix.groups() * GROUP; i += DEPTH) memcpy(lane + i * BLOCK, codes + i, DEPTH);
}

// `largest` is of the whole row, though the matrix may have only a rank's part of it.
static void round_to_bytes(const Matrix& matrix, Int output, const float* row, float largest, int8_t* codes) {
  float scale = matrix.scales[output] = std::max(largest / 127, __FLT_MIN__);
  for (Int i = 0, width = matrix.groups() * GROUP; i < width; i++) codes[i] = (int32_t)__builtin_rintf(row[i] / scale);
  place_bytes(matrix, output, codes);
}

INLINE Floats lower(Floats a, Floats b) { return a < b ? a : b; }
INLINE Floats higher(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats nearest(Floats x, float least, float most) {
  constexpr float WHOLE = 3 << 22;  // A float of this size has no fraction.
  return lower(higher(x, Floats{} + least), Floats{} + most) + WHOLE - WHOLE;
}

// The sixteen values that a group's weights may take, in units of their output's scale. Each lane is another output.
struct Grid {
  Floats step, shift;

  // The nearest one that can be stored.
  static Grid around(Floats middle, Floats step) {
    step = nearest(step, 1, 127);
    return {step, nearest(-middle / step / SHIFT_UNIT, -127, 127)};
  }

  // Beside an outlier most weights are small, and are served best by a value of exactly zero.
  Grid through_zero() const {
    Floats code_of_zero = nearest(MIDDLE_CODE + shift * SHIFT_UNIT, 0, 15);
    return {step, (code_of_zero - MIDDLE_CODE) / SHIFT_UNIT};
  }

  void choose(const Floats* weights, Floats* codes) const {
    Floats inverse = 1 / step, zero = MIDDLE_CODE + shift * SHIFT_UNIT;
    for (int i = 0; i < GROUP; i++) codes[i] = nearest(weights[i] * inverse + zero, 0, 15);
  }

  Floats value(Floats code) const { return (code - MIDDLE_CODE - shift * SHIFT_UNIT) * step; }

  // The grid on which the codes that this one gives fit best, by least squares.
  Grid refitted(const Floats* weights) const {
    Floats codes[GROUP], c = {}, w = {}, cc = {}, cw = {};
    choose(weights, codes);
    for (int i = 0; i < GROUP; i++) {
      c += codes[i];
      w += weights[i];
      cc += codes[i] * codes[i];
      cw += codes[i] * weights[i];
    }
    Floats variance = GROUP * cc - c * c;  // None if all weights are alike.
    Floats slope = variance > 0 ? nearest((GROUP * cw - c * w) / variance, 1, 127) : step;
    return around((w - slope * c) / GROUP + slope * MIDDLE_CODE, slope);
  }

  Floats error(const Floats* weights) const {
    Floats codes[GROUP], squares = {};
    choose(weights, codes);
    for (int i = 0; i < GROUP; i++) squares += (value(codes[i]) - weights[i]) * (value(codes[i]) - weights[i]);
    return squares;
  }
};

static Grid best_grid(const Floats* weights) {
  Floats least = {}, most = {};  // With zero in its range, a grid's shift can be stored.
  for (int i = 0; i < GROUP; i++) least = lower(least, weights[i]), most = higher(most, weights[i]);
  Floats reach = (most - least) / 15;
  Grid best = {};
  Floats best_error = Floats{} + INFINITY;
  for (int width = 0; width < WIDTHS; width++) {
    Grid grid = Grid::around((least + most) / 2, reach * (1 - NARROWING * width));
    grid = (width % 2 ? grid.through_zero() : grid).refitted(weights);
    Floats error = grid.error(weights);
    best = {error < best_error ? grid.step : best.step, error < best_error ? grid.shift : best.shift};
    best_error = lower(error, best_error);
  }
  return best;
}

// LANES outputs from `first` on, whose `rows` are `stride` apart.
static void round_to_nibbles(const Matrix& matrix, Int first, const float* rows, Int stride) {
  Floats scales;
  for (int lane = 0; lane < LANES; lane++)
    scales[lane] = largest_of(rows + lane * stride, matrix.inputs) / MIDDLE_CODE / 127;
  *(Floats*)(matrix.scales + first) = scales;
  for (Int index = 0; index < matrix.groups(); index++) {
    Floats weights[GROUP], codes[GROUP];
    for (int i = 0; i < GROUP; i++) {
      for (int lane = 0; lane < LANES; lane++) weights[i][lane] = rows[lane * stride + index * GROUP + i];
      weights[i] /= scales;
    }
    Grid grid = best_grid(weights);
    grid.choose(weights, codes);

    int8_t* group = matrix.group(first / BLOCK, index);
    for (int lane = 0; lane < LANES; lane++) {
      group[first % BLOCK + lane] = grid.step[lane];
      group[BLOCK + first % BLOCK + lane] = grid.shift[lane];
    }
    for (int eight = 0; eight < GROUP / 8; eight++) {
      Ints packed = {};
      for (int i = 0; i < 8; i++)
        packed |= __builtin_convertvector(codes[8 * eight + i], Ints) << (i % DEPTH * 32 / DEPTH + i / DEPTH * 4);
      *(Ints*)(group + 2 * BLOCK + 4 * (eight * BLOCK + first % BLOCK)) = packed;
    }
  }
}

// `weights` is [outputs, length], of which the matrix takes the columns from `first_input` on.
EXPORT void round_matrix(Int threads, const char* weights, Int stored, Int length, Int first_input,
                         const Matrix* matrix) {
  Int stride = length + GROUP, row_bytes = length * (stored == FLOAT32 ? 4 : 2);
#pragma omp parallel num_threads(threads)
  {
    std::vector<float> rows(LANES * stride);
    std::vector<int8_t> codes(stride);
#pragma omp for schedule(dynamic, BLOCK / LANES)
    for (Int first = 0; first < matrix->blocks() * BLOCK; first += LANES) {
      for (Int output = first; output < first + LANES; output++) {
        float* row = rows.data() + (output - first) * stride;
        if (output < matrix->outputs)
          read_row(weights + output * row_bytes, stored, length, row);
        else
          std::fill_n(row, length, 0);
        float largest = largest_of(row, length);
        std::fill_n(row + first_input + matrix->inputs, GROUP, 0);
        if (matrix->bits == 8) round_to_bytes(*matrix, output, row + first_input, largest, codes.data());
      }
      if (matrix->bits == 4) round_to_nibbles(*matrix, first, rows.data() + first_input, stride);
    }
  }
}
