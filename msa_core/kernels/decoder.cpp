// The transformer with rounded weights, as msa_core/models/llama.py has it in PyTorch.
#include "attention.h"
#include "product.h"

// Rows that go through a layer together, so that their activations stay in cache.
constexpr Int STRIP = 96;
// Each thread rounds up to so many rows for itself, which is quicker than getting them from another core.
constexpr Int FEW_ROWS = 2;

struct Layer {
  Matrix qkv, output, gate_up, down;
  const float *input_norm, *mlp_norm;
  const float* qk_norm;  // [heads + KV heads, head size], or null
  Int hidden, heads, kv_heads, head_dim;
  double eps;
};

// Memory for rounded rows.
class RowStore {
  Scratch<int16_t> codes;
  Scratch<float> floats;

 public:
  Rows take(Int count, Int groups) {
    Int room = Rows::room_for(count);
    float* scales = floats.take(room * (1 + groups));
    return {codes.take(room * groups * GROUP), scales + room, scales, groups};
  }
};

// A strip's working memory, which the threads share.
struct Work {
  Rows rows;
  float* gate_up;

  Work(Int groups, Int gate_up_size) {
    static thread_local RowStore for_rows;
    static thread_local Scratch<float> for_gate_up;
    rows = for_rows.take(STRIP, groups);
    gate_up = for_gate_up.take(STRIP * gate_up_size);
  }
  explicit Work(const Layer& layer)
      : Work(std::max({layer.qkv.groups(), layer.output.groups(), layer.down.groups()}), layer.gate_up.outputs) {}
};

static thread_local Attention attention;

// Multiplies `count` rows by the matrix, and writes or adds the result to `out`.
// source(row, spare) gives a row, which it may compute into `spare`.
template <bool ADD, class Source>
static void apply(Member& member, const Matrix& matrix, Int count, Source source, const Work& work, float* out) {
  static thread_local Scratch<float> for_spare;
  static thread_local RowStore for_own_rows;
  float* spare = for_spare.take(matrix.inputs);
  Rows x = count <= FEW_ROWS ? for_own_rows.take(count, matrix.groups()) : work.rows;
  x.groups = matrix.groups();
  auto round_row = [&](Int row) { x.set(row, source(row, spare), matrix.inputs); };

  Int rounded = count <= FEW_ROWS ? 0 : count;
  if (rounded) member.share(count, round_row);
  member.share(matrix.blocks(), [&](Int block) {
    for (; rounded < count; rounded++) round_row(rounded);
    multiply<ADD>(x, count, matrix, block, out);
  });
}

static float* normalise(const float* x, const float* weight, Int length, float eps, float* out) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (Int i = 0; i < length; i++) squares += x[i] * x[i];
  float scale = 1 / std::sqrt(squares / length + eps);
  for (Int i = 0; i < length; i++) out[i] = x[i] * scale * weight[i];
  return out;
}

static void rotate(float* head, const float* cos, const float* signed_sin, Int half) {
#pragma omp simd
  for (Int i = 0; i < half; i++) {
    float a = head[i], b = head[half + i];
    head[i] = a * cos[i] + b * signed_sin[i];
    head[half + i] = b * cos[half + i] + a * signed_sin[half + i];
  }
}

static void first_half(Member& member, const Layer& layer, const float* hidden, const float* cos,
                       const float* signed_sin, Int rows, const Work& work, float* qkv) {
  Int size = layer.hidden, d = layer.head_dim;
  for (Int start = 0; start < rows; start += STRIP) {
    Int count = std::min(STRIP, rows - start);
    auto input = [&](Int row, float* spare) {
      return normalise(hidden + (start + row) * size, layer.input_norm, size, layer.eps, spare);
    };
    apply<false>(member, layer.qkv, count, input, work, qkv + start * layer.qkv.outputs);
    member.share(count, [&](Int index) {
      Int row = start + index;
      for (Int h = 0; h < layer.heads + layer.kv_heads; h++) {
        float* head = qkv + row * layer.qkv.outputs + h * d;
        if (layer.qk_norm) normalise(head, layer.qk_norm + h * d, d, layer.eps, head);
        rotate(head, cos + row * d, signed_sin + row * d, d / 2);
      }
    });
  }
}

// Changes `hidden` in place.
static void second_half(Member& member, const Layer& layer, float* hidden, const float* attended, Int rows,
                        const Work& work) {
  Int size = layer.hidden, mlp = layer.down.inputs;
  for (Int start = 0; start < rows; start += STRIP) {
    Int count = std::min(STRIP, rows - start);
    float* strip = hidden + start * size;
    auto heads = [&](Int row, float*) { return attended + (start + row) * layer.output.inputs; };
    auto normed = [&](Int row, float* spare) {
      return normalise(strip + row * size, layer.mlp_norm, size, layer.eps, spare);
    };
    auto gated = [&](Int row, float* spare) {
      const float* gate = work.gate_up + row * 2 * mlp;
#pragma omp simd
      for (Int i = 0; i < mlp; i++) spare[i] = gate[i] / (1 + exponential(-gate[i])) * gate[mlp + i];
      return spare;
    };
    apply<true>(member, layer.output, count, heads, work, strip);
    apply<false>(member, layer.gate_up, count, normed, work, work.gate_up);
    apply<true>(member, layer.down, count, gated, work, strip);
  }
}

// A token's K and V into a pool of float32, or of int8 as msa_core/kernels/quantization.py rounds them.
static void store(const float* kv, const Pool& pool, char* slot) {
  Int d = pool.head_dim;
  if (pool.format == FLOAT32) return (void)memcpy(slot, kv, 2 * pool.kv_heads * d * 4);
  for (Int head = 0; head < 2 * pool.kv_heads; head++, kv += d, slot += d + 4) {
    float largest = 0;
    for (Int i = 0; i < d; i++) largest = std::max(largest, std::fabs(kv[i]));
    float scale = std::max(largest / 127, __FLT_MIN__);
    for (Int i = 0; i < d; i++) slot[i] = (int8_t)__builtin_rintf(kv[i] / scale);
    memcpy(slot + d, &scale, 4);
  }
}

EXPORT void linear(Int threads, const Matrix* matrix, const float* x, Int rows, float* out) {
  Work work(matrix->groups(), 0);
  Team::run(threads, [&](Member& member) {
    for (Int start = 0; start < rows; start += STRIP) {
      auto input = [&](Int row, float*) { return x + (start + row) * matrix->inputs; };
      apply<false>(member, *matrix, std::min(STRIP, rows - start), input, work, out + start * matrix->outputs);
    }
  });
}

EXPORT void project(Int threads, const Layer* layer, const float* hidden, const float* cos, const float* signed_sin,
                    Int rows, float* qkv) {
  Work work(*layer);
  Team::run(threads, [&](Member& member) { first_half(member, *layer, hidden, cos, signed_sin, rows, work, qkv); });
}

EXPORT void finish(Int threads, const Layer* layer, float* hidden, const float* attended, Int rows) {
  Work work(*layer);
  Team::run(threads, [&](Member& member) { second_half(member, *layer, hidden, attended, rows, work); });
}

EXPORT void attend(Int threads, const float* q, Int heads, const Pool* pool, const Batch* batch, float* out) {
  Attention& shared = attention;
  Team::run(threads, [&](Member& member) {
    shared.attend(member, q, heads * pool->head_dim, heads, *pool, *batch, out);
  });
}

// A step through `depth` consecutive layers. The pool and the batch are the first one's.
EXPORT void step(Int threads, const Layer* layers, Int depth, float* hidden, const float* cos, const float* signed_sin,
                 Int rows, const Pool* first_pool, const Batch* first_batch) {
  static thread_local Scratch<float> scratch;
  Int stride = layers->qkv.outputs, q_size = layers->output.inputs;
  float* qkv = scratch.take(rows * (stride + q_size));
  float* attended = qkv + rows * stride;
  Work work(*layers);
  Attention& shared = attention;
  Team::run(threads, [&](Member& member) {
    Pool pool = *first_pool;
    Batch batch = *first_batch;
    for (const Layer* layer = layers; layer < layers + depth; layer++) {
      first_half(member, *layer, hidden, cos, signed_sin, rows, work, qkv);
      member.share(rows, [&](Int row) {
        if (batch.slots[row] >= 0) store(qkv + row * stride + q_size, pool, pool.slot(batch.slots[row]));
      });
      shared.attend(member, qkv, stride, layer->heads, pool, batch, attended);
      second_half(member, *layer, hidden, attended, rows, work);
      pool.next_layer();
      batch.next_layer();
    }
  });
}
