// Makes calls into the kernel library for support/emulated.py, in a process of another architecture.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>

struct Call {
  char name[32];
  int64_t words[5];
};

// Every argument is an integer or a pointer, so this one type fits every function.
using Function = int64_t (*)(int64_t, int64_t, int64_t, int64_t, int64_t);

// Arguments: the library, the shared file, and the address and size at which to map it.
int main(int, char** arguments) {
  void *library = dlopen(arguments[1], RTLD_NOW), *base = (void*)atoll(arguments[3]);
  void* mapped = mmap(base, atoll(arguments[4]), PROT_READ | PROT_WRITE, MAP_SHARED, open(arguments[2], O_RDWR), 0);
  if (!library || mapped != base) return 1;
  for (Call call; read(0, &call, sizeof call) == sizeof call;) {
    const int64_t* w = call.words;
    auto function = Function(dlsym(library, call.name));
    int64_t result = function(w[0], w[1], w[2], w[3], w[4]);
    if (write(1, &result, sizeof result) < 0) return 1;
  }
}
