// A batch of routing queries against int8 keys, in one pass, as memory_node/search/scoring.py has it in PyTorch.
#include <functional>

#include "screening.h"
#include "team.h"

struct Query {
  Int first, last;  // its rows, one for each routing token
  Int mean_of_tokens, mean_of_chunks;
  double reach;  // what a score may gain for each unit of a key's error
};

struct Scan {
  const Keys& keys;
  const float* errors;
  const Query* queries;
  Int count;
  QueryRows x;
  float* by_chunk;  // [queries, chunks]
};

// The keys of one task.
constexpr Int TASK = 8 * BLOCK;

// Calls sink(query, scores, how many) for each query, with the block of keys from `first` on.
template <class Sink>
static void score_block(const QueryRows& x, const Query* query, const Keys& keys, Int first, const int32_t* chosen,
                        Sink sink) {
  Int first_row = query->first;
  float reduced[BLOCK];
  auto reduce = [&](Int row, const float* products, int n) {
    if (first_row + row == query->first)
      std::copy_n(products, BLOCK, reduced);
    else if (query->mean_of_tokens)
      for (int i = 0; i < BLOCK; i++) reduced[i] += products[i];
    else
      for (int i = 0; i < BLOCK; i++) reduced[i] = std::max(reduced[i], products[i]);
    if (first_row + row + 1 < query->last) return;
    for (int i = 0; query->mean_of_tokens && i < BLOCK; i++) reduced[i] /= query->last - query->first;
    sink(query++, reduced, n);
  };
  multiply(x, keys, first, reduce, chosen);
}

static void score_all(Int threads, const Scan& scan, const int32_t* chosen) {
  Int chunks = scan.keys.rows;
  Team::run(threads, [&](Member& member) {
    member.share((chunks + TASK - 1) / TASK, [&](Int task) {
      for (Int first = task * TASK; first < std::min(chunks, (task + 1) * TASK); first += BLOCK)
        score_block(scan.x, scan.queries, scan.keys, first, chosen, [&](auto* query, float* scores, int n) {
          float *out = scan.by_chunk + (query - scan.queries) * chunks + first, reach = query->reach;
          for (int i = 0; i < n; i++) out[i] = scores[i] + reach * scan.errors[chosen ? chosen[first + i] : first + i];
        });
    });
  });
}

#ifdef HAS_BYTE_PRODUCTS
// Screening pays for a query that fills most of a screen's lanes, over many keys.
constexpr Int SCREENED_ROWS = 20, SCREENED_CHUNKS = 8192;
// int32 holds the sum of so many products of bytes.
constexpr Int SCREENED_WIDTH = 1 << 15;
// A key is scored finely unless so many tasks each have a key whose estimate is beyond its bound.
constexpr Int RIVALS = 64;

static bool is_worth_screening(const Scan& scan) {
  auto suits = [](const Query& query) {
    bool takes_best = !query.mean_of_tokens && !query.mean_of_chunks;
    return takes_best && query.last - query.first >= SCREENED_ROWS && std::isfinite(query.reach);
  };
  const Keys& keys = scan.keys;
  bool keys_suit = keys.rows >= SCREENED_CHUNKS && keys.width % (4 * LANES) == 0 && keys.width <= SCREENED_WIDTH;
  return keys_suit && std::all_of(scan.queries, scan.queries + scan.count, suits);
}

// Tightens one query's `bounds` for those of some chunks that reach `bar`.
static void refine(const Scan& scan, const Query& query, Int first, Int last, float bar, float* bounds) {
  std::vector<int32_t> chosen;
  for (Int chunk = first; chunk < last; chunk++)
    if (bounds[chunk] - (float)query.reach * scan.errors[chunk] >= bar) chosen.push_back(chunk);
  Keys keys{scan.keys.codes, scan.keys.scales, (Int)chosen.size(), scan.keys.width};
  Int row = query.first;
  QueryRows x{scan.x.codes + row * keys.width, scan.x.scales + row, query.last - row, keys.width};
  for (Int at = 0; at < keys.rows; at += BLOCK)
    score_block(x, &query, keys, at, chosen.data(), [&](const Query*, const float* scores, int n) {
      for (int i = 0; i < n; i++) bounds[chosen[at + i]] = scores[i] + (float)query.reach * scan.errors[chosen[at + i]];
    });
}

static void screen_all(Int threads, const Scan& scan, const float* vectors, Int length) {
  Int chunks = scan.keys.rows, tasks = (chunks + TASK - 1) / TASK, parts = 4 * threads;
  std::vector<Screen> screens;
  for (const Query* query = scan.queries; query < scan.queries + scan.count; query++)
    screens.emplace_back(vectors + query->first * length, query->last - query->first, length, scan.keys.width);
  std::vector<float> best(scan.count * tasks, -INFINITY);  // [queries, tasks]

  Team::run(threads, [&](Member& member) {
    member.share(tasks, [&](Int task) {
      for (Int first = task * TASK; first < std::min(chunks, (task + 1) * TASK); first += BLOCK) {
        KeyBlock block(scan.keys, first);
        for (Int q = 0; q < scan.count; q++) {
          float estimates[BLOCK], reach = scan.queries[q].reach;
          screens[q].estimate(block, estimates);
          best[q * tasks + task] = std::max(best[q * tasks + task], *std::max_element(estimates, estimates + BLOCK));
          for (Int i = 0; i < std::min<Int>(BLOCK, chunks - first); i++)
            scan.by_chunk[q * chunks + first + i] =
                estimates[i] + screens[q].error * block.lengths[i] + reach * scan.errors[first + i];
        }
      }
    });
    member.share(scan.count, [&](Int q) {
      float* own = &best[q * tasks];
      std::nth_element(own, own + RIVALS - 1, own + tasks, std::greater<float>());
    });
    member.share(scan.count * parts, [&](Int task) {
      Int q = task / parts, part = task % parts;
      refine(scan, scan.queries[q], chunks * part / parts, chunks * (part + 1) / parts, best[q * tasks + RIVALS - 1],
             scan.by_chunk + q * chunks);
    });
  });
}
#endif

static void reduce_to_passages(Int threads, const Scan& scan, const int32_t* owners, float* scores) {
  Int chunks = scan.keys.rows, passages = owners[chunks - 1] + 1;
#pragma omp parallel for collapse(2) num_threads(threads) if (chunks > 4096)
  for (Int q = 0; q < scan.count; q++)
    for (Int first = 0; first < passages; first += 1024) {
      Int c = std::lower_bound(owners, owners + chunks, first) - owners;
      for (Int passage = first; passage < std::min(first + 1024, passages); passage++) {
        float largest = -INFINITY, total = 0, n = 0;
        for (; c < chunks && owners[c] == passage; c++, n++) {
          largest = std::max(largest, scan.by_chunk[q * chunks + c]);
          total += scan.by_chunk[q * chunks + c];
        }
        scores[q * passages + passage] = scan.queries[q].mean_of_chunks ? total / n : largest;
      }
    }
}

// A passage's chunks are together, and `owners` numbers them from 0. With `chosen`, only those chunks are scored, and
// `keys` and `owners` count only them. `scores` is [queries, passages].
EXPORT void scan(Int threads, const Keys* keys, const float* errors, const int32_t* chosen, const int32_t* owners,
                 const float* vectors, Int length, const Query* queries, Int count, float* scores) {
  static thread_local Scratch<int16_t> for_codes;
  static thread_local Scratch<float> for_scales, for_chunks;
  Int rows = queries[count - 1].last;
  QueryRows x{for_codes.take(rows * keys->width), for_scales.take(rows), rows, keys->width};
  for (Int row = 0; row < rows; row++) x.set(row, vectors + row * length, length);
  Scan scan{*keys, errors, queries, count, x, for_chunks.take(count * keys->rows)};
#ifdef HAS_BYTE_PRODUCTS
  if (!chosen && is_worth_screening(scan))
    screen_all(threads, scan, vectors, length);
  else
#endif
    score_all(rows * keys->rows > 512 ? threads : 1, scan, chosen);
  reduce_to_passages(threads, scan, owners, scores);
}
