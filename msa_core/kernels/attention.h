// Attention over each run's blocks, read where they lie.
#pragma once

#include "attend_few.h"
#include "attend_many.h"
#include "team.h"

// Shared by a team of threads, all of which call `attend`.
class Attention {
  // A run with more queries is taken in tiles of them, and not in spans of its slots.
  static constexpr Int FEW_QUERIES = 8;

  // A span from its `first` slot, with where its partials go; or a tile from its `first` query, with its head.
  struct Task {
    Int run, first, place;
  };
  std::vector<Task> tasks;
  std::vector<Int> first_partials;  // by run
  Scratch<char> scratch;
  char* partials;

  static bool is_tiled(const Batch& batch, Int run) {
    return (batch.queries(run) > FEW_QUERIES || !batch.causal) && batch.length(run);
  }
  static Int spans_of(const Batch& batch, Int run) {
    return is_tiled(batch, run) ? 0 : (batch.length(run) + SPAN - 1) / SPAN;
  }
  static Int tiles_of(const Batch& batch, Int run) {
    return is_tiled(batch, run) ? (batch.queries(run) + QUERY_TILE - 1) / QUERY_TILE : 0;
  }

  void plan(const Batch& batch, Int heads, Int partial_bytes) {
    tasks.clear(), first_partials.clear();
    Int used = 0;
    for (Int run = 0; run < batch.runs; run++) {
      first_partials.push_back(used);
      for (Int span = 0; span < spans_of(batch, run); span++, used += batch.queries(run) * heads)
        tasks.push_back({run, span * SPAN, used});
      for (Int head = 0; head < heads; head++)
        for (Int tile = 0; tile < tiles_of(batch, run); tile++) tasks.push_back({run, tile * QUERY_TILE, head});
    }
    partials = scratch.take(used * partial_bytes);
  }

  template <int FORMAT, int D>
  void attend_as(Member& member, const float* q, Int stride, Int heads, const Pool& pool, const Batch& batch,
                 float* out) {
    member.share(1, [&](Int) { plan(batch, heads, sizeof(Partial<D>)); });
    Int count = 0;
    for (Int run = 0; run < batch.runs; run++) count += spans_of(batch, run) + heads * tiles_of(batch, run);
    member.share(count, [&](Int index) {
      auto [run, first, place] = tasks[index];
      Int row = batch.query_starts[run];
      if (is_tiled(batch, run)) {
        TileAttention<FORMAT, D> tile;
        tile.attend(pool, batch, run, first, place / (heads / pool.kv_heads), q + row * stride + place * D, stride,
                    out + (row * heads + place) * D, heads * D);
      } else {
        SpanAttention<FORMAT, D> span(pool, batch, run, first, heads);
        span.attend(q + row * stride, stride, (Partial<D>*)partials + place);
      }
    });
    member.share(batch.runs, [&](Int run) {
      Int each = is_tiled(batch, run) ? 0 : batch.queries(run) * heads;
      for (Int at = 0; at < each; at++)
        merge<D>((Partial<D>*)partials + first_partials[run] + at, spans_of(batch, run), each,
                 out + (batch.query_starts[run] * heads + at) * D);
    });
  }

  template <int FORMAT>
  static auto choose(Int head_dim) {
    return head_dim == 32 ? &Attention::attend_as<FORMAT, 32>
           : head_dim == 64 ? &Attention::attend_as<FORMAT, 64>
                            : &Attention::attend_as<FORMAT, 128>;
  }

 public:
  // Rows of `q` are `stride` floats apart. `out` is [rows, heads, head size].
  void attend(Member& member, const float* q, Int stride, Int heads, const Pool& pool, const Batch& batch, float* out) {
    Int d = pool.head_dim;
    const auto by_format = {choose<FLOAT32>(d), choose<FLOAT16>(d), choose<BFLOAT16>(d), choose<INT8>(d)};
    (this->*by_format.begin()[pool.format])(member, q, stride, heads, pool, batch, out);
  }
};
