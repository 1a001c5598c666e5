// Attention of a few queries, as in decoding, which is bound by reading the cache.
//
// A run's slots are cut into spans, which threads take as they come. Each span's softmax is
// kept apart, and they are merged in order, so the result doesn't depend on the threads or the batch.
#pragma once

#include "paged.h"

constexpr int SPAN = 64, STRIDE = 4, AHEAD = 16;

// One query head's attention over one span, before it is normalised.
template <int D>
struct Partial {
  Floats values[D / LANES];
  float largest, total;
};

// Up to SPAN slots of one run, for all of its queries and heads.
//
// It reads the keys and then the values, STRIDE slots at a time for all heads, so that memory is read in order.
template <int FORMAT, int D>
struct SpanAttention {
  // The span of that run which begins with its `first` slot.
  SpanAttention(const Pool& pool, const Batch& batch, Int run, Int first, Int heads)
      : heads(heads), kv_heads(pool.kv_heads), queries(batch.queries(run)) {
    Int left = batch.length(run) - first, slots = std::min<Int>(SPAN, left);
    auto keys_of = [&](Int index) { return pool.slot(batch.slot(run, first + index, pool.block_size)); };
    padded = (slots + STRIDE - 1) / STRIDE * STRIDE;
    visible = left - (queries - 1);
    for (Int j = 0; j < padded; j++) {
      halves[j] = keys_of(std::min(j, slots - 1));
      halves[padded + j] = halves[j] + kv_heads * R::BYTES;
    }
    for (Int j = 0; j < AHEAD; j++) halves[2 * padded + j] = keys_of(std::min(slots + j, left - 1));
  }

  // `q` has a row for each query, `stride` apart. `out` has an entry for each query and head.
  void attend(const float* q, Int stride, Partial<D>* out) const {
    static thread_local Scratch<float> for_weights;
    auto weights = (float(*)[SPAN])for_weights.take(queries * heads * SPAN);
    each_stride(0, [&](Int s, Int offset, Int t, Int head) {
      score(q + t * stride + head * D, halves + s, offset, weights[t * heads + head] + s);
    });
    for (Int at = 0; at < queries * heads; at++)
      softmax(weights[at], std::clamp<Int>(visible + at / heads, 0, SPAN), out[at]);
    each_stride(padded, [&](Int s, Int offset, Int t, Int head) {
      int seen = std::clamp<Int>(visible + t - s, 0, STRIDE);
      add_values(weights[t * heads + head] + s, halves + padded + s, offset, seen, out[t * heads + head]);
    });
  }

 private:
  using R = Row<FORMAT, D>;
  // Where its slots' keys are, their values, and the next span's keys. The last slot repeats to a whole stride.
  const char* halves[2 * SPAN + AHEAD];
  Int padded, heads, kv_heads, queries;
  // The slots that the first query sees, which may be more than the span has, or none.
  Int visible;

  // Calls work(first slot, offset of the KV head, query, head), while it fetches what lies AHEAD.
  template <class Work>
  void each_stride(Int first_half, Work work) const {
    Int group = heads / kv_heads, fetched = 0;
    const char* const* next = halves + first_half + AHEAD;
    for (Int s = 0; s < padded; s += STRIDE)
      for (Int kv_head = 0; kv_head < kv_heads; kv_head++) {
        for (int row = 0; row < STRIDE; row++) {
          R::fetch(*next + fetched * R::BYTES);
          if (++fetched == kv_heads) fetched = 0, next++;
        }
        for (Int t = 0; t < queries; t++)
          for (Int head = kv_head * group; head < (kv_head + 1) * group; head++) work(s, kv_head * R::BYTES, t, head);
      }
  }

  INLINE void score(const float* q, const char* const* keys, Int offset, float* out) {
    UNROLL for (int s = 0; s < STRIDE; s += 4) {
      Floats sums[4];
      UNROLL for (int j = 0; j < 4; j++) {
        sums[j] = *(const Floats*)q * R::load(keys[s + j] + offset, 0);
        UNROLL for (int i = 1; i < D / LANES; i++) sums[j] += ((const Floats*)q)[i] * R::load(keys[s + j] + offset, i);
      }
      *(Four*)(out + s) = totals(sums[0], sums[1], sums[2], sums[3]) * (1 / std::sqrt((float)D));
    }
  }

  INLINE void softmax(float* weights, int count, Partial<D>& out) {
    float largest = -INFINITY, total = 0;
#pragma omp simd reduction(max : largest)
    for (int s = 0; s < count; s++) largest = weights[s] > largest ? weights[s] : largest;
#pragma omp simd reduction(+ : total)
    for (int s = 0; s < count; s++) total += weights[s] = exponential(weights[s] - largest);
    UNROLL for (int i = 0; i < D / LANES; i++) out.values[i] = Floats{};
    out.largest = largest, out.total = total;
  }

  INLINE void add_values(const float* weights, const char* const* values, Int offset, int count, Partial<D>& out) {
    Floats sums[D / LANES];
    UNROLL for (int i = 0; i < D / LANES; i++) sums[i] = out.values[i];
    for (int s = 0; s < count; s++) {
      UNROLL for (int i = 0; i < D / LANES; i++) sums[i] += weights[s] * R::load(values[s] + offset, i);
    }
    UNROLL for (int i = 0; i < D / LANES; i++) out.values[i] = sums[i];
  }
};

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
