// Finds what this processor can run.
#pragma once

#include "simd.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace continuo {

// Linux saves AMX's registers only for a process that has asked.
inline bool enable_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr unsigned kBFloat16AndTilesAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (d & kBFloat16AndTilesAndInt8) != kBFloat16AndTilesAndInt8) return false;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

// The best of INSTRUCTION_SETS in library.py that runs here.
inline int processor_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  if (!__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512bw")) return 1;
  if (!__builtin_cpu_supports("avx512vnni")) return 2;
#if defined(CONTINUO_KNOWS_EXTENSIONS)
  if (__builtin_cpu_supports("avx512bf16")) return enable_amx() ? 5 : 4;
#endif
  return 3;
#elif defined(__aarch64__) && defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__aarch64__) && defined(__APPLE__)
  return 1;
#else
  return 0;
#endif
}

}  // namespace continuo
