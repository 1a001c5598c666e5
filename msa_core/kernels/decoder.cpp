// The transformer with int8 weights, as msa_core/models/decoder.py has it in PyTorch.
//
// An exported function starts one team of threads. The others share out their loops among that team.
#include "attention.h"
#include "product.h"

// Rows that go through a layer together, so that their activations stay in cache.
constexpr Int STRIP = 96;

struct Layer {
  Matrix qkv, output, gate_up, down;
  const float *input_norm, *mlp_norm;
  const float* qk_norm;  // [heads + KV heads, head size], or null
  Int hidden, heads, kv_heads, head_dim;
  double eps;
};

// One strip's working memory.
struct Work {
  int16_t* codes;
  float *scales, *floats;

  Work(Int width, Int floats_per_row) {
    static thread_local Scratch<int16_t> for_codes;
    static thread_local Scratch<float> for_floats;
    codes = for_codes.take(STRIP * width);
    scales = for_floats.take(STRIP * (1 + floats_per_row));
    floats = scales + STRIP;
  }
  explicit Work(const Layer& layer)
      : Work(std::max({layer.qkv.width, layer.output.width, layer.down.width}),
             std::max(layer.hidden, layer.gate_up.rows)) {}
};

static thread_local Attention attention;

// Multiplies the `count` rows that `source` gives by the matrix, and writes or adds the result to `out`.
template <bool ADD, class Source>
static void apply(const Matrix& matrix, Int count, Int length, Source source, const Work& work, float* out) {
  Rows x{work.codes, work.scales, count, matrix.width};
#pragma omp for
  for (Int row = 0; row < count; row++) x.set(row, source(row), length);
#pragma omp for schedule(guided, 2)
  for (Int first = 0; first < matrix.rows; first += BLOCK)
    multiply(x, matrix, first, [&](Int row, float* products, int n) {
      float* at = out + row * matrix.rows + first;
      for (int i = 0; matrix.bias && i < n; i++) products[i] += matrix.bias[first + i];
#pragma omp simd
      for (int i = 0; i < n; i++) at[i] = ADD ? at[i] + products[i] : products[i];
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

static void first_half(const Layer& layer, const float* hidden, const float* cos, const float* signed_sin, Int rows,
                       const Work& work, float* qkv) {
  Int size = layer.hidden, d = layer.head_dim;
  for (Int start = 0; start < rows; start += STRIP) {
    Int count = std::min(STRIP, rows - start);
    auto input = [&](Int row) {
      return normalise(hidden + (start + row) * size, layer.input_norm, size, layer.eps, work.floats + row * size);
    };
    apply<false>(layer.qkv, count, size, input, work, qkv + start * layer.qkv.rows);
#pragma omp for
    for (Int row = start; row < start + count; row++)
      for (Int h = 0; h < layer.heads + layer.kv_heads; h++) {
        float* head = qkv + row * layer.qkv.rows + h * d;
        if (layer.qk_norm) normalise(head, layer.qk_norm + h * d, d, layer.eps, head);
        rotate(head, cos + row * d, signed_sin + row * d, d / 2);
      }
  }
}

// Changes `hidden` in place.
static void second_half(const Layer& layer, float* hidden, const float* attended, Int rows, const Work& work) {
  Int size = layer.hidden, q_size = layer.heads * layer.head_dim, mlp = layer.gate_up.rows / 2;
  for (Int start = 0; start < rows; start += STRIP) {
    Int count = std::min(STRIP, rows - start);
    float* strip = hidden + start * size;
    auto heads = [&](Int row) { return attended + (start + row) * q_size; };
    auto normed = [&](Int row) {
      return normalise(strip + row * size, layer.mlp_norm, size, layer.eps, work.floats + row * size);
    };
    auto gated = [&](Int row) {
      float* gate = work.floats + row * 2 * mlp;
#pragma omp simd
      for (Int i = 0; i < mlp; i++) gate[i] = gate[i] / (1 + exponential(-gate[i])) * gate[mlp + i];
      return gate;
    };
    apply<true>(layer.output, count, q_size, heads, work, strip);
    apply<false>(layer.gate_up, count, size, normed, work, work.floats);
    apply<true>(layer.down, count, mlp, gated, work, strip);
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

EXPORT void linear(Int threads, const Matrix* matrix, const float* x, Int rows, Int length, float* out) {
  Work work(matrix->width, 0);
#pragma omp parallel num_threads(threads)
  for (Int start = 0; start < rows; start += STRIP) {
    auto input = [&](Int row) { return x + (start + row) * length; };
    apply<false>(*matrix, std::min(STRIP, rows - start), length, input, work, out + start * matrix->rows);
  }
}

EXPORT void project(Int threads, const Layer* layer, const float* hidden, const float* cos, const float* signed_sin,
                    Int rows, float* qkv) {
  Work work(*layer);
#pragma omp parallel num_threads(threads)
  first_half(*layer, hidden, cos, signed_sin, rows, work, qkv);
}

EXPORT void finish(Int threads, const Layer* layer, float* hidden, const float* attended, Int rows) {
  Work work(*layer);
#pragma omp parallel num_threads(threads)
  second_half(*layer, hidden, attended, rows, work);
}

EXPORT void attend(Int threads, const float* q, Int heads, const Pool* pool, const Batch* batch, float* out) {
  Attention& shared = attention;
#pragma omp parallel num_threads(threads)
  shared.attend(q, heads * pool->head_dim, heads, *pool, *batch, out);
}

// A decode step through `depth` consecutive layers. The pool and the batch are the first one's.
EXPORT void step(Int threads, const Layer* layers, Int depth, float* hidden, const float* cos, const float* signed_sin,
                 Int rows, const Pool* first_pool, const Batch* first_batch) {
  static thread_local Scratch<float> scratch;
  Int stride = layers->qkv.rows, q_size = layers->heads * layers->head_dim;
  float* qkv = scratch.take(rows * (stride + q_size));
  float* attended = qkv + rows * stride;
  Work work(*layers);
  Attention& shared = attention;
#pragma omp parallel num_threads(threads)
  {
    Pool pool = *first_pool;
    Batch batch = *first_batch;
    for (const Layer* layer = layers; layer < layers + depth; layer++) {
      first_half(*layer, hidden, cos, signed_sin, rows, work, qkv);
#pragma omp for nowait  // Attention begins with a barrier.
      for (Int row = 0; row < rows; row++)
        if (batch.slots[row] >= 0) store(qkv + row * stride + q_size, pool, pool.slot(batch.slots[row]));
      shared.attend(qkv, stride, layer->heads, pool, batch, attended);
      second_half(*layer, hidden, attended, rows, work);
      pool.next_layer();
      batch.next_layer();
    }
  }
}
