// What simd.h asks for, in NEON with its dot product, which adds four products of bytes to each lane.
//
// So an input of 16 bits is split in two signed bytes, high * 256 + low, each with a sum of its own.
#pragma once

#include <arm_neon.h>

constexpr int DEPTH = 4;
using Codes = Ints;
using Inputs = int32x4x2_t;

struct Sum {
  int32x4_t high, low;
};

// Four inputs become their four high bytes, and then their four low ones.
INLINE void arrange(int16_t* inputs, Int count) {
  for (Int first = 0; first < count; first += DEPTH) {
    int8_t bytes[2 * DEPTH];
    for (int i = 0; i < DEPTH; i++) {
      bytes[i] = (inputs[first + i] + 128) >> 8;
      bytes[DEPTH + i] = inputs[first + i] - 256 * bytes[i];
    }
    memcpy(inputs + first, bytes, sizeof bytes);
  }
}

INLINE Codes load_codes(const void* at) { return *(const Ints*)at; }
INLINE Inputs load_inputs(const int16_t* at) { return vld2q_s32((const int32_t*)at); }
INLINE Inputs spread(const int16_t* at) { return vld2q_dup_s32((const int32_t*)at); }

INLINE Sum add_products(Sum sum, Inputs inputs, Codes codes) {
  return {vdotq_s32(sum.high, (int8x16_t)inputs.val[0], (int8x16_t)codes),
          vdotq_s32(sum.low, (int8x16_t)inputs.val[1], (int8x16_t)codes)};
}

INLINE Floats to_floats(Sum sum) { return (Floats)vfmaq_n_f32(vcvtq_f32_s32(sum.low), vcvtq_f32_s32(sum.high), 256); }

INLINE Floats from_int8(const void* at) {
  uint32_t four;
  memcpy(&four, at, 4);
  return (Floats)vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(four)))));
}
INLINE Floats from_float16(const void* at) { return (Floats)vcvt_f32_f16((float16x4_t)vld1_u8((const uint8_t*)at)); }
INLINE Floats from_bfloat16(const void* at) { return (Floats)vshll_n_u16((uint16x4_t)vld1_u8((const uint8_t*)at), 16); }

INLINE Four totals(Floats a, Floats b, Floats c, Floats d) {
  return (Four)vpaddq_f32(vpaddq_f32((float32x4_t)a, (float32x4_t)b), vpaddq_f32((float32x4_t)c, (float32x4_t)d));
}

// Arm's cores notice a run of whole lines by themselves, and don't fetch them.
INLINE void stream(const char* from, char* to, Int size) { memcpy(to, from, size); }
INLINE void end_streams() {}
INLINE void relax() { asm volatile("isb"); }
