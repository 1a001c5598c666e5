// A batch of routing queries against int8 keys, in one pass, as memory_node/search/scoring.py has it in PyTorch.
#include "keys.h"

struct Query {
  Int first, last;  // its rows, one for each routing token
  Int mean_of_tokens, mean_of_chunks;
  double reach;  // what a score may gain for each unit of a key's error
};

// A passage's chunks are together, and `owners` numbers them from 0. With `chosen`, only those chunks are scored, and
// `keys` and `owners` count only them. `scores` is [queries, passages].
EXPORT void scan(Int threads, const Keys* keys, const float* errors, const int32_t* chosen, const int32_t* owners,
                 const float* vectors, Int length, const Query* queries, Int count, float* scores) {
  static thread_local Scratch<int16_t> for_codes;
  static thread_local Scratch<float> for_scales, for_chunks;
  Int rows = queries[count - 1].last, chunks = keys->rows, passages = owners[chunks - 1] + 1;
  QueryRows x{for_codes.take(rows * keys->width), for_scales.take(rows), rows, keys->width};
  float* by_chunk = for_chunks.take(count * chunks);
  for (Int row = 0; row < rows; row++) x.set(row, vectors + row * length, length);
#pragma omp parallel num_threads(threads) if (rows * chunks > 512)
  {
#pragma omp for schedule(guided, 8)
    for (Int first = 0; first < chunks; first += BLOCK) {
      const Query* query = queries;
      float reduced[BLOCK];
      auto reduce = [&](Int row, const float* products, int n) {
        if (row == query->first)
          std::copy_n(products, BLOCK, reduced);
        else if (query->mean_of_tokens)
          for (int i = 0; i < BLOCK; i++) reduced[i] += products[i];
        else
          for (int i = 0; i < BLOCK; i++) reduced[i] = std::max(reduced[i], products[i]);
        if (row + 1 < query->last) return;
        float share = query->mean_of_tokens ? 1.f / (query->last - query->first) : 1, reach = query->reach;
        float* out = by_chunk + (query++ - queries) * chunks + first;
        for (int i = 0; i < n; i++) out[i] = reduced[i] * share + reach * errors[chosen ? chosen[first + i] : first + i];
      };
      multiply(x, *keys, first, reduce, chosen);
    }
#pragma omp for collapse(2)
    for (Int q = 0; q < count; q++)
      for (Int first = 0; first < passages; first += 1024) {
        Int c = std::lower_bound(owners, owners + chunks, first) - owners;
        for (Int passage = first; passage < std::min(first + 1024, passages); passage++) {
          float largest = -INFINITY, total = 0, n = 0;
          for (; c < chunks && owners[c] == passage; c++, n++) {
            largest = std::max(largest, by_chunk[q * chunks + c]);
            total += by_chunk[q * chunks + c];
          }
          scores[q * passages + passage] = queries[q].mean_of_chunks ? total / n : largest;
        }
      }
  }
}
