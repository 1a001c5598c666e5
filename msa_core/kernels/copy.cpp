// Copies rows of KV between a pool and a buffer, as msa_core/transport/rows.py has it in numpy.
#include "simd.h"

// Past the caches. Nothing reads it again soon, and an ordinary store would first fetch the line that it overwrites.
static void stream(const char* from, char* to, Int size) {
  if ((reinterpret_cast<Int>(to) | size) % 64) {
    std::memcpy(to, from, size);
    return;
  }
  for (Int at = 0; at < size; at += 32) {
    __m256i bytes = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at));
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at), bytes);
  }
}

// Both keep to one thread. More would take their cores from whatever computes.
EXPORT void gather_rows(Int, const char* pool, const Int* indices, Int count, Int width, char* buffer) {
  for (Int row = 0; row < count; row++) stream(pool + indices[row] * width, buffer + row * width, width);
  _mm_sfence();
}

EXPORT void scatter_rows(Int, char* pool, const Int* indices, Int count, Int width, const char* buffer) {
  for (Int row = 0; row < count; row++) stream(buffer + row * width, pool + indices[row] * width, width);
  _mm_sfence();
}
