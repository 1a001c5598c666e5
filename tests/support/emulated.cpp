// Makes one call into a build of the kernels, on memory that emulated.py has laid out in a file.
//
// The file begins with 64-bit words: the call's arguments, how many pointers there are, and where each one is.
// A pointer holds an offset into the file until it is moved here.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

using Word = int64_t;
constexpr int ARGUMENTS = 12;

// Its arguments are the library, the function and the file.
int main(int, char** given) {
  int file = open(given[3], O_RDWR);
  char* memory = (char*)mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  Word* w = (Word*)memory;
  for (Word i = 0; i < w[ARGUMENTS]; i++) *(Word*)(memory + w[ARGUMENTS + 1 + i]) += (Word)memory;
  using Function = void (*)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);
  auto function = (Function)dlsym(dlopen(given[1], RTLD_NOW), given[2]);
  function(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11]);
}
