// Finds the chunks whose keys agree in sign with a query most often, as memory_node/search/sign_index.py has it in numpy.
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
// Meanwhile it fetches the planes of the next votes. With SWEEP it fetches the lines from `sweep` to `end` instead.
template <bool SWEEP>
static void count_votes(const Bits* block, const Bits* next_block, const int32_t* votes, Int count, const Bits* sweep,
                        const Bits* end, Bits* counts) {
  memset(counts, 0, bits_for(count) * PLANE_BYTES);
  Int steps = count / GROUP * VECTORS, share = (end - sweep + steps - 1) / steps;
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
      for (Int i = 0; SWEEP && i < share; i++) __builtin_prefetch(sweep++, 0, 2);
      Bits low[4];
      UNROLL for (int bit = 0; bit < 4; bit++) low[bit] = counts[bit * VECTORS + v];
      Bits carry = add_many<4>(low, [&](int i) {
        if (!SWEEP) __builtin_prefetch(ahead[i] + v, 0, 2);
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

// Raises `most` to `counts`, chunk by chunk.
INLINE void keep_larger(const Bits* counts, Int bits, Bits* most) {
  for (Int v = 0; v < VECTORS; v++) {
    Bits larger = {};
    for (Int at = v; at < bits * VECTORS; at += VECTORS)
      larger = (counts[at] & ~most[at]) | (larger & ~(counts[at] ^ most[at]));
    for (Int at = v; at < bits * VECTORS; at += VECTORS) most[at] ^= (most[at] ^ counts[at]) & larger;
  }
}

// Marks the `wanted` allowed chunks of highest count, and those that tie with the last, by fixing its count bit by bit.
// `counts` is [bits, words].
static void select_most(const uint64_t* counts, Int bits, const uint64_t* allowed, Int words, Int wanted,
                        uint64_t* chosen) {
  std::vector<uint64_t> tied(allowed, allowed + words);
  for (Int bit = bits - 1; bit >= 0; bit--) {
    const uint64_t* set = counts + bit * words;
    Int reaching = 0;
    for (Int w = 0; w < words && reaching < wanted; w++) reaching += __builtin_popcountll(tied[w] & set[w]);
    uint64_t too_few = reaching < wanted ? -1 : 0;
#pragma omp simd
    for (Int w = 0; w < words; w++) {
      chosen[w] |= tied[w] & set[w] & too_few;
      tied[w] &= set[w] ^ too_few;
    }
    if (too_few) wanted -= reaching;
  }
  for (Int w = 0; w < words; w++) chosen[w] |= tied[w];
}

// `planes` is [blocks, width, plane], and `votes` is [rows, count]. A chunk counts what its best row gives it.
// Writes to `out` how many chunks were chosen, and then those chunks.
EXPORT void shortlist(Int threads, const Bits* planes, Int blocks, Int width, const int32_t* votes, Int rows, Int count,
                      const uint64_t* allowed, Int wanted, int32_t* out) {
  static thread_local Scratch<uint64_t> scratch;
  Int bits = bits_for(count);
  uint64_t* counts = scratch.take(blocks * bits * WORDS);
#pragma omp parallel for num_threads(threads) schedule(guided)
  for (Int b = 0; b < blocks; b++) {
    alignas(64) Bits own[32 * VECTORS], most[32 * VECTORS];
    const Bits *block = planes + b * width * VECTORS, *next = block + width * VECTORS;
    // Many rows read most of a block between them, and it comes faster in order.
    auto count_row = rows * count > width && rows > 1 ? count_votes<true> : count_votes<false>;
    for (Int row = 0; row < rows; row++) {
      const Bits *sweep = next + width * VECTORS * row / rows, *end = next + width * VECTORS * (row + 1) / rows;
      count_row(block, next, votes + row * count, count, sweep, end, row ? own : most);
      if (row) keep_larger(own, bits, most);
    }
    for (Int bit = 0; bit < bits; bit++) memcpy(counts + (bit * blocks + b) * WORDS, most + bit * VECTORS, PLANE_BYTES);
  }
  std::vector<uint64_t> chosen(blocks * WORDS);
  select_most(counts, bits, allowed, blocks * WORDS, wanted, chosen.data());
  int32_t found = 0;
  for (Int w = 0; w < blocks * WORDS; w++)
    for (uint64_t word = chosen[w]; word; word &= word - 1) out[++found] = 64 * w + __builtin_ctzll(word);
  out[0] = found;
}
