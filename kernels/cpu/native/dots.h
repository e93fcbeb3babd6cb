// Dot products in which each 32-bit lane multiplies a few small numbers by as many others, and adds them to its sum.
#pragma once

#include "simd.h"

namespace continuo {

// Keeps gcc from regrouping a chain of integer additions, which needs more registers than there are.
template <class V>
INLINE V in_order(V sums) {
#if defined(__x86_64__)
  __asm__("" : "+v"(sums));
#endif
  return sums;
}

// `byte_dot` multiplies four bytes, and `word_dot` two signed 16-bit words. On x86 the first bytes are unsigned.
#if defined(CONTINUO_VNNI)
constexpr bool kFirstIsUnsigned = true, kPairsSaturate = false;
// With the intrinsics, gcc 12 copies each accumulator twice.
INLINE Ints byte_dot(Ints sums, Bits a, Bits b) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
INLINE Ints word_dot(Ints sums, Bits a, Bits b) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
#elif defined(CONTINUO_AVX512) || defined(CONTINUO_AVX2)
// Neighbouring products of bytes are first added in 16 bits.
constexpr bool kFirstIsUnsigned = true, kPairsSaturate = true;
#define CONTINUO_PAIRS_SATURATE
#if defined(CONTINUO_AVX512)
INLINE Shorts pair_products(Bits a, Bits b) { return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
INLINE Ints word_products(Bits a, Bits b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
INLINE Bits times_sign(Bits a, Bits of) { return (Bits)((Bytes)of < 0 ? -(Bytes)a : (Bytes)a); }
#else
INLINE Shorts pair_products(Bits a, Bits b) { return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE Ints word_products(Bits a, Bits b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
INLINE Bits times_sign(Bits a, Bits of) { return (Bits)_mm256_sign_epi8((__m256i)a, (__m256i)of); }
#endif
INLINE Ints add_pairs(Shorts x) { return word_products((Bits)x, Bits{} + 0x00010001); }
INLINE Ints byte_dot(Ints sums, Bits a, Bits b) { return in_order(sums + add_pairs(pair_products(a, b))); }
INLINE Ints word_dot(Ints sums, Bits a, Bits b) { return in_order(sums + word_products(a, b)); }
#elif defined(CONTINUO_NEON)
constexpr bool kFirstIsUnsigned = false, kPairsSaturate = false;
INLINE Ints byte_dot(Ints sums, Bits a, Bits b) { return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)a, (int8x16_t)b); }
INLINE Ints word_dot(Ints sums, Bits a, Bits b) {
  int32x4_t even = vmlal_s16((int32x4_t)sums, vmovn_s32((int32x4_t)a), vmovn_s32((int32x4_t)b));
  return (Ints)vmlal_s16(even, vshrn_n_s32((int32x4_t)a, 16), vshrn_n_s32((int32x4_t)b, 16));
}
#else
constexpr bool kFirstIsUnsigned = false, kPairsSaturate = false;
INLINE Ints byte_dot(Ints sums, Bits a, Bits b) {
  typedef uint16_t Words __attribute__((vector_size(kLanes * 4)));
  auto even = [](Bits x) { return (Shorts)((Words)x << 8) >> 8; };
  auto odd = [](Bits x) { return (Shorts)x >> 8; };
  Bits pairs = (Bits)(even(a) * even(b) + odd(a) * odd(b));  // they fit, as one operand is never -128
  return sums + ((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16);
}
INLINE Ints word_dot(Ints sums, Bits a, Bits b) {
#if defined(__x86_64__)
  return sums + (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  return sums + ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16) + ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}
#endif

// The ways to multiply a vector of weights by a lane of activations, which are `Value`s. A sum begins at `start`.
template <class V>
struct IntegerDot {
  using Value = V;
  using Sums = Ints;
  static INLINE Ints begin(int32_t start) { return Ints{} + start; }
  static INLINE Vec total(Ints sums, int32_t) { return to_floats(sums); }
};

struct WordDot : IntegerDot<int16_t> {
  static constexpr float kMostWeight = 12287, kMostInput = 20479;  // winograd.h adds the two, in 16 bits

  static INLINE Ints add(Ints sums, Bits weights, Bits x) { return word_dot(sums, weights, x); }
};

// Signed activations. Where pairs saturate, a weight is at most 128.
struct ByteDot : IntegerDot<int8_t> {
  static INLINE Ints add(Ints sums, Bits weights, Bits x) { return byte_dot(sums, weights, x); }
};

// Signed weights. Where pairs saturate, two neighbours add up to at most 128.
struct SwappedByteDot : IntegerDot<uint8_t> {
  static INLINE Ints add(Ints sums, Bits weights, Bits x) { return byte_dot(sums, x, weights); }
};

#if defined(CONTINUO_PAIRS_SATURATE)
// For weights so small that a whole group's sums fit in 16 bits.
struct SmallByteDot : IntegerDot<int8_t> {
  static INLINE Ints begin(int32_t) { return Ints{}; }
  static INLINE Ints add(Ints sums, Bits weights, Bits x) { return (Ints)in_order((Shorts)sums + pair_products(weights, x)); }
  static INLINE Vec total(Ints sums, int32_t start) { return to_floats(add_pairs((Shorts)sums) + start); }
};

// For weights that span a whole byte. They are signed, and their signs move to the activations.
struct FullByteDot : IntegerDot<int8_t> {
  static INLINE Ints add(Ints sums, Bits weights, Bits x) {
    return byte_dot(sums, times_sign(weights, weights), times_sign(x, weights));
  }
};
#else
using SmallByteDot = ByteDot;
using FullByteDot = ByteDot;
#endif
constexpr bool kFullBytesAreUnsigned = kFirstIsUnsigned && !kPairsSaturate;

struct FloatDot {
  using Value = float;
  using Sums = Vec;
  static INLINE Vec begin(int32_t) { return Vec{}; }
  static INLINE Vec add(Vec sums, Bits weights, Bits x) { return fma((Vec)weights, (Vec)x, sums); }
  static INLINE Vec total(Vec sums, int32_t) { return sums; }
};

#if defined(CONTINUO_EXTENSIONS)
// Only for a processor with AVX512_BF16. The compiler is not told of it, so it is used nowhere else.
struct BFloatDot : FloatDot {
  using Value = BFloat;
  static INLINE Vec add(Vec sums, Bits weights, Bits x) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
  }
};
#endif

// Four bytes, in every lane.
INLINE Bits splat_bytes(const void* from) { return load_as<uint32_t>(from) + Bits{}; }

// Each lane's lowest byte.
INLINE void store_low(int8_t* to, Ints values) {
#if defined(CONTINUO_AVX2)
  __m256i bytes = _mm256_shuffle_epi8((__m256i)values, _mm256_set1_epi32(0x0c080400));
  _mm_storel_epi64((__m128i*)to, _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)));
#else
  typedef int8_t Narrow __attribute__((vector_size(kLanes)));
  store_as(to, __builtin_convertvector(values, Narrow));
#endif
}

// Each lane's value, which fits in 16 bits.
INLINE void store_low(int16_t* to, Ints values) {
#if defined(CONTINUO_AVX2)
  store_as(to, _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1)));
#else
  typedef int16_t Narrow __attribute__((vector_size(kLanes * 2)));
  store_as(to, __builtin_convertvector(values, Narrow));
#endif
}

// Twice kLanes values, as words.
INLINE Bits load_words(const int16_t* from) { return load_as<Bits>(from); }
INLINE Bits load_words(const int8_t* from) {
#if defined(CONTINUO_AVX512)
  return (Bits)_mm512_cvtepi8_epi16(load_as<__m256i>(from));
#elif defined(CONTINUO_AVX2)
  return (Bits)_mm256_cvtepi8_epi16(load_as<__m128i>(from));
#else
  typedef int8_t Narrow __attribute__((vector_size(kLanes * 2)));
  return (Bits)__builtin_convertvector(load_as<Narrow>(from), Shorts);
#endif
}

// The least scale at which `count` values round to words whose length, as a vector, is below the root of 2^31. No dot
// product of two such vectors can then overflow. `values` is padded with zeros to whole vectors.
INLINE float word_scale(const float* values, int count, float most_word = 32700) {
  constexpr float kMostLength = 46000;
  const float largest = largest_magnitude(values, count) + kLeastScale, inverse = 1 / largest;
  Vec squares{};
  for (int i = 0; i < count; i += kLanes) squares = fma(load(values + i) * inverse, load(values + i) * inverse, squares);
  return largest * std::max(1 / most_word, std::sqrt(sum_of(squares)) / kMostLength);
}

template <class T>
INLINE void round_to(T* to, const float* values, int count, float scale) {
  const float inverse = 1 / scale;
  int i = 0;
#if defined(CONTINUO_AVX512)
  // One shuffle takes the low halves of two vectors, where narrowing each would take four.
  const auto low_halves = (__m512i)(lane_indices() * 0x40004 + 0x20000);
  auto rounded = [&](int at) { return (__m512i)(load(values + at) * inverse + kRounder); };
  for (; sizeof(T) == 2 && i + 2 * kLanes <= count; i += 2 * kLanes)
    store_as(to + i, _mm512_permutex2var_epi16(rounded(i), low_halves, rounded(i + kLanes)));
#endif
  for (; i < count; i += kLanes) store_low(to + i, nearest_ints(load(values + i) * inverse));
}

}  // namespace continuo
