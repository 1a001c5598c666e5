// Finds the chunks whose keys agree in sign with a query most often, as memory_node/sign_index.py has it in numpy.
//
// Counts are kept as planes of bits too, so an instruction works on as many chunks as a vector has bits.
#include "simd.h"

// Of one dimension of one block of chunks.
constexpr Int PLANE_BYTES = 512, VECTORS = PLANE_BYTES / sizeof(Bits), WORDS = PLANE_BYTES / 8;
constexpr Int GROUP = 16;

INLINE Int bits_for(Int count) { return 64 - __builtin_clzll(count); }

// Adds two planes to `sum`, and returns the carries.
INLINE Bits add(Bits& sum, Bits a, Bits b) {
  Bits odd = sum ^ a, carry = (sum & a) | (odd & b);
  sum = odd ^ b;
  return carry;
}

// Adds 2^LEVEL planes to the counts' lowest bits, and returns what carries into bit LEVEL.
template <int LEVEL, class Read>
INLINE Bits add_many(Bits* low, Read read, int first = 0) {
  if constexpr (LEVEL == 0)
    return read(first);
  else {
    Bits a = add_many<LEVEL - 1>(low, read, first), b = add_many<LEVEL - 1>(low, read, first + (1 << (LEVEL - 1)));
    return add(low[LEVEL - 1], a, b);
  }
}

// A vote is twice a dimension, plus 1 if the query is negative there. `counts` is [bits, VECTORS].
static void count_votes(const Bits* block, const Bits* next_block, const int32_t* votes, Int count, Bits* counts) {
  memset(counts, 0, bits_for(count) * PLANE_BYTES);
  for (Int at = 0; at < count; at += GROUP) {
    const Bits *planes[GROUP], *ahead[GROUP];
    uint64_t flips[GROUP];
    for (int i = 0; i < GROUP; i++) {
      Int later = at + GROUP + i;
      planes[i] = block + (votes[at + i] >> 1) * VECTORS;
      flips[i] = -(uint64_t)(votes[at + i] & 1);
      ahead[i] = later < count ? block + (votes[later] >> 1) * VECTORS : next_block + (votes[i] >> 1) * VECTORS;
    }
    Int bits = bits_for(at + GROUP);
    for (Int v = 0; v < VECTORS; v++) {
      Bits low[4];
      UNROLL for (int bit = 0; bit < 4; bit++) low[bit] = counts[bit * VECTORS + v];
      Bits carry = add_many<4>(low, [&](int i) {
        __builtin_prefetch(ahead[i] + v, 0, 2);
        return planes[i][v] ^ flips[i];
      });
      UNROLL for (int bit = 0; bit < 4; bit++) counts[bit * VECTORS + v] = low[bit];
      for (Int bit = 4; bit < bits; bit++) {
        Bits old = counts[bit * VECTORS + v];
        counts[bit * VECTORS + v] = old ^ carry;
        carry &= old;
      }
    }
  }
}

// Marks the `wanted` allowed chunks of highest count, and those that tie with the last, by fixing its count bit by bit.
static void select_most(const uint64_t* counts, Int bits, const uint64_t* allowed, Int blocks, Int wanted,
                        uint64_t* chosen) {
  static thread_local Scratch<uint64_t> scratch;
  Int words = blocks * WORDS;
  uint64_t *tied = scratch.take(2 * words), *above = tied + words;
  std::copy_n(allowed, words, tied);
  std::fill_n(above, words, 0);
  for (Int bit = bits - 1; bit >= 0; bit--) {
    Int reaching = 0;
    for (Int b = 0; b < blocks && reaching < wanted; b++) {
      UNROLL for (Int w = 0; w < WORDS; w++) {
        reaching += __builtin_popcountll(tied[b * WORDS + w] & counts[(bit * blocks + b) * WORDS + w]);
      }
    }
    uint64_t too_few = reaching < wanted ? -1 : 0;
#pragma omp simd
    for (Int w = 0; w < words; w++) {
      above[w] |= tied[w] & counts[bit * words + w] & too_few;
      tied[w] &= counts[bit * words + w] ^ too_few;
    }
    if (too_few) wanted -= reaching;
  }
#pragma omp critical
  for (Int w = 0; w < words; w++) chosen[w] |= above[w] | tied[w];
}

// `planes` is [blocks, width, plane], and `votes` is [rows, count]. Writes to `out` how many chunks some row chose,
// and then those chunks.
EXPORT void shortlist(Int threads, const Bits* planes, Int blocks, Int width, const int32_t* votes, Int rows, Int count,
                      const uint64_t* allowed, Int wanted, int32_t* out) {
  static thread_local Scratch<uint64_t> scratch;
  Int bits = bits_for(count);
  uint64_t* counts = scratch.take(rows * blocks * bits * WORDS);
  std::vector<uint64_t> chosen(blocks * WORDS);
#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(guided)
    for (Int b = 0; b < blocks; b++)
      for (Int row = 0; row < rows; row++) {
        alignas(64) Bits own[32 * VECTORS];
        count_votes(planes + b * width * VECTORS, planes + (b + 1) * width * VECTORS, votes + row * count, count, own);
        for (Int bit = 0; bit < bits; bit++)
          memcpy(counts + ((row * bits + bit) * blocks + b) * WORDS, own + bit * VECTORS, PLANE_BYTES);
      }
#pragma omp for
    for (Int row = 0; row < rows; row++)
      select_most(counts + row * blocks * bits * WORDS, bits, allowed, blocks, wanted, chosen.data());
  }
  int32_t found = 0;
  for (Int w = 0; w < blocks * WORDS; w++)
    for (uint64_t word = chosen[w]; word; word &= word - 1) out[++found] = 64 * w + __builtin_ctzll(word);
  out[0] = found;
}
