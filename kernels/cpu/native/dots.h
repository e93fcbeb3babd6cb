// Integer dot products: each 32-bit lane multiplies four bytes by four others, and adds them to its sum.
#pragma once

#include "simd.h"

namespace continuo {

// x86 multiplies unsigned bytes by signed ones. The others take two signed operands.
#if defined(CONTINUO_VNNI)
constexpr bool kFirstIsUnsigned = true, kPairsSaturate = false;
INLINE Ints dot(Ints sums, Bits a, Bits b) {
  // With the intrinsic, gcc 12 copies each accumulator twice.
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
#elif defined(CONTINUO_AVX512) || defined(CONTINUO_AVX2)
// Neighbouring products are first added in 16 bits.
constexpr bool kFirstIsUnsigned = true, kPairsSaturate = true;
typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));
#if defined(CONTINUO_AVX512)
INLINE Shorts pair_products(Bits a, Bits b) { return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
INLINE Ints add_pairs(Shorts x) { return (Ints)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1)); }
#else
INLINE Shorts pair_products(Bits a, Bits b) { return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE Ints add_pairs(Shorts x) { return (Ints)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1)); }
#endif
// Keeps gcc from regrouping a chain of integer additions, which needs more registers than there are.
template <class V>
INLINE V in_order(V sums) {
  __asm__("" : "+v"(sums));
  return sums;
}
INLINE Ints dot(Ints sums, Bits a, Bits b) { return in_order(sums + add_pairs(pair_products(a, b))); }
// For products so small that a whole step's sums fit in 16 bits.
INLINE Ints small_dot(Ints sums, Bits a, Bits b) { return (Ints)in_order((Shorts)sums + pair_products(a, b)); }
INLINE Ints small_total(Ints sums) { return add_pairs((Shorts)sums); }
#define CONTINUO_SMALL_DOTS
#elif defined(CONTINUO_NEON)
constexpr bool kFirstIsUnsigned = false, kPairsSaturate = false;
INLINE Ints dot(Ints sums, Bits a, Bits b) { return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)a, (int8x16_t)b); }
#else
constexpr bool kFirstIsUnsigned = false, kPairsSaturate = false;
INLINE Ints dot(Ints sums, Bits a, Bits b) {
  typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));
  typedef uint16_t Words __attribute__((vector_size(kLanes * 4)));
  auto even = [](Bits x) { return (Shorts)((Words)x << 8) >> 8; };
  auto odd = [](Bits x) { return (Shorts)x >> 8; };
  Bits pairs = (Bits)(even(a) * even(b) + odd(a) * odd(b));  // they fit, as one operand is never -128
  return sums + ((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16);
}
#endif

#if !defined(CONTINUO_SMALL_DOTS)
INLINE Ints small_dot(Ints sums, Bits a, Bits b) { return dot(sums, a, b); }
INLINE Ints small_total(Ints sums) { return sums; }
#endif

// Four bytes, in every lane.
INLINE Bits splat_bytes(const void* from) { return load_as<uint32_t>(from) + Bits{}; }

// Each lane's lowest byte.
INLINE void store_bytes(void* to, Ints values) {
#if defined(CONTINUO_AVX2)
  __m256i bytes = _mm256_shuffle_epi8((__m256i)values, _mm256_set1_epi32(0x0c080400));
  _mm_storel_epi64((__m128i*)to, _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)));
#else
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  Bytes bytes = __builtin_convertvector(values, Bytes);
  std::memcpy(to, &bytes, sizeof bytes);
#endif
}

}  // namespace continuo
