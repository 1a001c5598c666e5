// A linear layer's weights in 8 or 4 bits, as rounding.cpp lays them out and product.h multiplies them.
//
// They lie in blocks of BLOCK outputs, one for each lane of a few vectors, so that no product needs a sum across lanes.
// A block is a run of groups, each of GROUP inputs. Both sizes are padded with zeros.
//
//   8 bits: a group is [GROUP / DEPTH][BLOCK][DEPTH] of int8. A weight is its code times its output's scale.
//   4 bits: a group is BLOCK steps and BLOCK shifts, all int8, then [GROUP / 8][BLOCK] of eight codes each. A weight is
//           (code - 7.5 - shift / 16) * step, times its output's scale.
#pragma once

#include "simd.h"

constexpr int BLOCK = 32, GROUP = 32;
constexpr float MIDDLE_CODE = 7.5f, SHIFT_UNIT = 1.f / 16;

constexpr Int group_bytes(Int bits) { return bits == 8 ? BLOCK * GROUP : BLOCK * (2 + GROUP / 2); }

struct Matrix {
  int8_t* codes;
  float* scales;      // for whole blocks
  const float* bias;  // the same, or null
  Int outputs, inputs, bits;

  Int blocks() const { return (outputs + BLOCK - 1) / BLOCK; }
  Int groups() const { return (inputs + GROUP - 1) / GROUP; }
  int8_t* group(Int block, Int index) const { return codes + (block * groups() + index) * group_bytes(bits); }
};
