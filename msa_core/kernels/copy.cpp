// Copies rows of KV between a pool and a buffer, as msa_core/transport/rows.py has it in numpy.
#include "simd.h"

// Past the caches. Nothing reads it again soon, and an ordinary store would first fetch the line that it overwrites.
static void copy_row(const char* from, char* to, Int size) {
  if ((reinterpret_cast<Int>(to) | size) % 64)
    std::memcpy(to, from, size);
  else
    stream(from, to, size);
}

// Both keep to one thread. More would take their cores from whatever computes.
EXPORT void gather_rows(Int, const char* pool, const Int* indices, Int count, Int width, char* buffer) {
  for (Int row = 0; row < count; row++) copy_row(pool + indices[row] * width, buffer + row * width, width);
  end_streams();
}

EXPORT void scatter_rows(Int, char* pool, const Int* indices, Int count, Int width, const char* buffer) {
  for (Int row = 0; row < count; row++) copy_row(buffer + row * width, pool + indices[row] * width, width);
  end_streams();
}
