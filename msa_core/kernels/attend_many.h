// Attention of many queries, as in a prompt, which is bound by arithmetic.
//
// Each lane is another query, so that the softmax needs nothing across lanes. It runs over one stretch of slots
// after another, and rescales what it has whenever a larger score turns up.
#pragma once

#include "paged.h"

// The queries that go together, and the slots of a stretch.
constexpr int QUERY_VECTORS = 2, QUERY_TILE = QUERY_VECTORS * LANES, STRETCH = 48;

// One head of up to QUERY_TILE consecutive queries of a run.
template <int FORMAT, int D>
class TileAttention {
  using R = Row<FORMAT, D>;
  // So many rows of sums fill the registers. It divides both a stretch and a head.
  static constexpr int ROWS = LANES == 8 ? 4 : 8;

  alignas(64) float q[D][QUERY_TILE] = {}, attended[D][QUERY_TILE] = {}, weights[STRETCH][QUERY_TILE];
  alignas(64) float keys[STRETCH][D], values[STRETCH][D];
  alignas(64) float largest[QUERY_TILE], total[QUERY_TILE] = {};

  // out[r] += the sum over i of by(r, i) * rows[i], for ROWS rows of `out`.
  template <class Factor>
  INLINE void add_rows(Factor by, const float (*rows)[QUERY_TILE], Int count, float (*out)[QUERY_TILE]) {
    typedef float Register __attribute__((vector_size(4 * LANES)));
    Register sums[ROWS][QUERY_VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int v = 0; v < QUERY_VECTORS; v++) sums[r][v] = ((Floats*)out[r])[v];
    for (Int i = 0; i < count; i++)
      UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int v = 0; v < QUERY_VECTORS; v++) sums[r][v] += by(r, i) * ((const Floats*)rows[i])[v];
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int v = 0; v < QUERY_VECTORS; v++) ((Floats*)out[r])[v] = sums[r][v];
  }

  // Turns `count` slots' scores into weights. The first query sees `visible` of them, and each next query one more.
  void softmax(int count, int visible) {
    alignas(64) float before[QUERY_TILE];
    std::copy_n(largest, QUERY_TILE, before);
    for (int s = 0; s < count; s++)
#pragma omp simd
      for (int t = 0; t < QUERY_TILE; t++)
        largest[t] = (s < visible + t) & (weights[s][t] > largest[t]) ? weights[s][t] : largest[t];
#pragma omp simd
    for (int t = 0; t < QUERY_TILE; t++) total[t] *= before[t] = exponential(before[t] - largest[t]);
    for (int d = 0; d < D; d++)
#pragma omp simd
      for (int t = 0; t < QUERY_TILE; t++) attended[d][t] *= before[t];
    for (int s = 0; s < count; s++)
#pragma omp simd
      for (int t = 0; t < QUERY_TILE; t++) {
        float weight = exponential(weights[s][t] - largest[t]);
        total[t] += weights[s][t] = s < visible + t ? weight : 0;
      }
  }

 public:
  // The run's queries from the `first` on. `all_q` and `out` are at the run's first row, and at this head.
  void attend(const Pool& pool, const Batch& batch, Int run, Int first, Int kv_head, const float* all_q, Int q_stride,
              float* out, Int out_stride) {
    Int queries = std::min<Int>(QUERY_TILE, batch.queries(run) - first);
    Int visible = batch.length(run) - batch.causal * (batch.queries(run) - first - 1);
    Int end = visible + batch.causal * (queries - 1);
    for (Int t = 0; t < queries; t++)
      for (int d = 0; d < D; d++) q[d][t] = all_q[(first + t) * q_stride + d] * (1 / std::sqrt((float)D));
    std::fill_n(largest, QUERY_TILE, -__FLT_MAX__);

    for (Int start = 0; start < end; start += STRETCH) {
      int count = std::min<Int>(STRETCH, end - start), padded = (count + ROWS - 1) / ROWS * ROWS;
      for (int s = 0; s < padded; s++) {
        Int slot = batch.slot(run, start + std::min(s, count - 1), pool.block_size);
        const char* key = pool.slot(slot) + kv_head * R::BYTES;
        UNROLL for (int i = 0; i < D / LANES; i++) {
          ((Floats*)keys[s])[i] = R::load(key, i);
          ((Floats*)values[s])[i] = R::load(key + pool.kv_heads * R::BYTES, i);
        }
      }
      std::fill_n(weights[0], padded * QUERY_TILE, 0);
      for (int s = 0; s < padded; s += ROWS) add_rows([&](int r, Int d) { return keys[s + r][d]; }, q, D, weights + s);
      softmax(count, visible - start);
      for (int d = 0; d < D; d += ROWS)
        add_rows([&](int r, Int s) { return values[s][d + r]; }, weights, count, attended + d);
    }
    for (Int t = 0; t < queries; t++)
      for (int d = 0; d < D; d++) out[(first + t) * out_stride + d] = attended[d][t] / total[t];
  }
};
