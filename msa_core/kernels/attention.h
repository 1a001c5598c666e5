// Attention of a few queries per run over its blocks, read where they lie.
//
// A run's slots are cut into spans, which threads take as they come. Each span's softmax is
// kept apart, and they are merged in order, so the result doesn't depend on the threads or the batch.
#pragma once

#include "simd.h"

constexpr int SPAN = 64;
enum Format { FLOAT32, FLOAT16, BFLOAT16, INT8 };

// One layer of the KV cache.
struct Pool {
  char* slots;  // [blocks, block size, 2, KV heads, row]
  Int format, blocks, block_size, kv_heads, head_dim;

  // An int8 row ends with its scale.
  Int row_bytes() const { return format == INT8 ? head_dim + 4 : head_dim * (format == FLOAT32 ? 4 : 2); }
  char* slot(Int index) const { return slots + index * 2 * kv_heads * row_bytes(); }
  void next_layer() { slots = slot(blocks * block_size); }
};

// PagedMetadata of msa_core/attention/metadata.py, at one layer.
struct Batch {
  const int32_t *slots, *query_starts, *table_rows, *token_starts, *token_lengths, *memory_lengths, *block_tables;
  Int runs, table_width;
  Int max_queries;  // Longer runs are skipped, and left to the caller.

  Int queries(Int run) const {
    Int count = query_starts[run + 1] - query_starts[run];
    return count <= max_queries ? count : 0;
  }
  // The slots that the run's last query sees: none if the run is skipped or is padding.
  Int length(Int run) const {
    return queries(run) && token_lengths[run] ? memory_lengths[run] + token_lengths[run] : 0;
  }
  // Where the cache holds one of those slots. Memory comes first, then tokens.
  Int slot(Int run, Int index, Int block_size) const {
    Int place = index < memory_lengths[run] ? index : index - memory_lengths[run] + token_starts[run];
    return block_tables[table_rows[run] * table_width + place / block_size] * block_size + place % block_size;
  }
  void next_layer() { memory_lengths += runs; }
};

// One query head's attention over one span, before it is normalised.
template <int D>
struct Partial {
  Floats values[D / LANES];
  float largest, total;
};

template <int FORMAT, int D>
struct Row {
  static constexpr int BYTES = FORMAT == INT8 ? D + 4 : D * (FORMAT == FLOAT32 ? 4 : 2);

  INLINE Floats load(const char* row, int i) {
    if constexpr (FORMAT == FLOAT32) return ((const Floats*)row)[i];
    if constexpr (FORMAT == FLOAT16) return from_float16(row + 2 * LANES * i);
    if constexpr (FORMAT == BFLOAT16) return from_bfloat16(row + 2 * LANES * i);
    float scale;
    memcpy(&scale, row + D, 4);
    return from_int8(row + LANES * i) * scale;
  }

  INLINE void fetch(const char* row) {
    UNROLL for (int at = 0; at < BYTES; at += 64) __builtin_prefetch(row + at, 0, 2);
  }
};

// `k` and `v` are the head's offsets in a slot. The first query to read a head fetches its V, and the next head's K.
template <int FORMAT, int D>
INLINE void attend_span(const float* q, char* const* slots, int count, Int k, Int v, bool first, Partial<D>& out) {
  using R = Row<FORMAT, D>;
  alignas(64) float weights[SPAN];
  for (int s = 0; s < count; s += 4) {
    Floats sums[4] = {};
    UNROLL for (int j = 0; j < 4; j++) {
      const char* slot = slots[std::min(s + j, count - 1)];
      if (first) R::fetch(slot + v), R::fetch(slot + k + R::BYTES);
      UNROLL for (int i = 0; i < D / LANES; i++) sums[j] += ((const Floats*)q)[i] * R::load(slot + k, i);
    }
    *(Four*)(weights + s) = totals(sums[0], sums[1], sums[2], sums[3]) * (1 / std::sqrt((float)D));
  }
  float largest = -INFINITY, total = 0;
#pragma omp simd reduction(max : largest)
  for (int s = 0; s < count; s++) largest = std::max(largest, weights[s]);
#pragma omp simd reduction(+ : total)
  for (int s = 0; s < count; s++) total += weights[s] = exponential(weights[s] - largest);
  Floats values[D / LANES] = {};
  for (int s = 0; s < count; s++) {
    UNROLL for (int i = 0; i < D / LANES; i++) values[i] += weights[s] * R::load(slots[s] + v, i);
  }
  std::copy_n(values, D / LANES, out.values);
  out.largest = largest, out.total = total;
}

template <int D>
INLINE void merge(const Partial<D>* partials, Int count, Int stride, float* out) {
  float largest = -INFINITY, total = 0;
  for (Int s = 0; s < count; s++) largest = std::max(largest, partials[s * stride].largest);
  Floats values[D / LANES] = {};
  for (Int s = 0; s < count; s++) {
    const Partial<D>& part = partials[s * stride];
    float weight = exponential(part.largest - largest);
    total += weight * part.total;
    UNROLL for (int i = 0; i < D / LANES; i++) values[i] += weight * part.values[i];
  }
  if (!count) total = 1;  // A padding run gives zeros.
  UNROLL for (int i = 0; i < D / LANES; i++)((Floats*)out)[i] = values[i] / total;
}

// Shared by a team of threads, all of which call `attend`.
class Attention {
  struct Span {
    Int run, first, partials;
  };
  std::vector<Span> spans;
  std::vector<Int> first_partials;  // by run
  Scratch<char> scratch;
  char* memory;

  template <int FORMAT, int D>
  void attend_as(const float* q, Int stride, Int heads, const Pool& pool, const Batch& batch, float* out) {
#pragma omp single
    {
      spans.clear(), first_partials.clear();
      Int used = 0;
      for (Int i = 0; i < batch.runs; i++) {
        first_partials.push_back(used);
        for (Int first = 0; first < batch.length(i); first += SPAN, used += batch.queries(i) * heads)
          spans.push_back({i, first, used});
      }
      memory = scratch.take(used * sizeof(Partial<D>));
    }
    Partial<D>* partials = (Partial<D>*)memory;
    Int group = heads / pool.kv_heads, row = pool.row_bytes();
#pragma omp for schedule(dynamic)
    for (size_t s = 0; s < spans.size(); s++) {
      auto [i, first, at] = spans[s];
      Int queries = batch.queries(i), left = batch.length(i) - first;
      char* slots[SPAN];
      for (Int j = 0; j < std::min<Int>(SPAN, left); j++) {
        slots[j] = pool.slot(batch.slot(i, first + j, pool.block_size));
        Row<FORMAT, D>::fetch(slots[j]);
      }
      for (Int head = 0; head < heads; head++)
        for (Int t = 0; t < queries; t++) {
          Int visible = std::clamp<Int>(left - (queries - 1 - t), 0, SPAN), k = head / group * row;
          attend_span<FORMAT, D>(q + (batch.query_starts[i] + t) * stride + head * D, slots, visible, k,
                                 k + pool.kv_heads * row, !t && head % group == 0, partials[at + t * heads + head]);
        }
    }
#pragma omp for collapse(2)
    for (Int i = 0; i < batch.runs; i++)
      for (Int head = 0; head < heads; head++)
        for (Int t = 0; t < batch.queries(i); t++)
          merge<D>(partials + first_partials[i] + t * heads + head, (batch.length(i) + SPAN - 1) / SPAN,
                   batch.queries(i) * heads, out + ((batch.query_starts[i] + t) * heads + head) * D);
  }

  template <int FORMAT>
  static auto choose(Int head_dim) {
    return head_dim == 32 ? &Attention::attend_as<FORMAT, 32>
           : head_dim == 64 ? &Attention::attend_as<FORMAT, 64>
                            : &Attention::attend_as<FORMAT, 128>;
  }

 public:
  // Rows of `q` are `stride` floats apart. `out` is [rows, heads, head size].
  void attend(const float* q, Int stride, Int heads, const Pool& pool, const Batch& batch, float* out) {
    Int d = pool.head_dim;
    const auto by_format = {choose<FLOAT32>(d), choose<FLOAT16>(d), choose<BFLOAT16>(d), choose<INT8>(d)};
    (this->*by_format.begin()[pool.format])(q, stride, heads, pool, batch, out);
  }
};
