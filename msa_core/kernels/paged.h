// The paged KV cache, and a batch over it.
#pragma once

#include "simd.h"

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
  Int causal;  // Or each query sees all of its run's slots, as in an encoder.

  Int queries(Int run) const { return query_starts[run + 1] - query_starts[run]; }
  // The slots that the run's last query sees: none if the run is padding.
  Int length(Int run) const { return token_lengths[run] ? memory_lengths[run] + token_lengths[run] : 0; }
  // Where the cache holds one of those slots. Memory comes first, then tokens.
  Int slot(Int run, Int index, uint32_t block_size) const {
    uint32_t place = index < memory_lengths[run] ? index : index - memory_lengths[run] + token_starts[run];
    return (Int)block_tables[table_rows[run] * table_width + place / block_size] * block_size + place % block_size;
  }
  void next_layer() { memory_lengths += runs; }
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
    UNROLL for (int at = 0; at < BYTES; at += 64) __builtin_prefetch(row + at);
  }
};
