// The vector type that every kernel is written over. Compiler flags choose its width.
//
// The build turns floating-point contraction off, so a multiply and an add fuse only where `fma`
// is written. Two paths that spell out the same arithmetic therefore give the same bits.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(CONTINUO_NEON)
#include <arm_neon.h>
#endif

// Older compilers come with assemblers that know neither bfloat16 dot products nor AMX.
#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define CONTINUO_KNOWS_EXTENSIONS
#if defined(CONTINUO_VNNI)
#define CONTINUO_EXTENSIONS
#endif
#endif

#define INLINE inline __attribute__((always_inline))
// gcc keeps an array of accumulators on the stack unless every loop over it is unrolled.
#define UNROLL _Pragma("GCC unroll 16")

namespace continuo {

#if defined(CONTINUO_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(CONTINUO_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(CONTINUO_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif
constexpr int kCacheLine = 64;
constexpr float kLeastScale = 1e-30f;  // added to a divisor that may be zero

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));
typedef int8_t Bytes __attribute__((vector_size(kLanes * 4)));

struct Half { uint16_t bits; };
struct BFloat { uint16_t bits; };
enum DType { kFloat32, kFloat16, kBFloat16, kInt16, kInt8 };

template <class To, class From>
INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class V>
INLINE V load_as(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
INLINE void store_as(void* to, V value) { std::memcpy(to, &value, sizeof value); }

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec load(const float* from) { return load_as<Vec>(from); }
INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
INLINE Vec abs(Vec v) { return (Vec)((Bits)v & 0x7fffffffu); }
INLINE Vec clamp(Vec v, float low, float high) { return min(max(v, splat(low)), splat(high)); }
INLINE Vec to_floats(Ints v) { return __builtin_convertvector(v, Vec); }
INLINE Ints to_ints(Vec v) { return __builtin_convertvector(v, Ints); }

constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
INLINE Vec nearest(Vec v) { return v + kRounder - kRounder; }
INLINE Ints nearest_ints(Vec v) { return (Ints)((Bits)(v + kRounder) - (Bits)splat(kRounder)); }

INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// The first `count` values, for a row's ragged end; other lanes hold `fill`.
INLINE Vec load_up_to(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load(from);
  float values[kLanes];
  for (int i = 0; i < kLanes; i++) values[i] = i < count ? from[i] : fill;
  return load(values);
}

INLINE void store_up_to(float* to, Vec v, int count) {
  if (count >= kLanes) return store(to, v);
  float values[kLanes];
  store(values, v);
  std::copy_n(values, count, to);
}

INLINE Ints lane_indices() {
  static constexpr int32_t indices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_as<Ints>(indices);
}

#if defined(CONTINUO_AVX512)
INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Vec load(const Half* from) { return _mm512_maskz_cvtph_ps(0xffff, load_as<__m256i>(from)); }
INLINE unsigned lanes_at_least(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
#elif defined(CONTINUO_AVX2)
INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Vec load(const Half* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }
INLINE unsigned lanes_at_least(Vec a, Vec b) { return _mm256_movemask_ps((Vec)(a >= b)); }
#elif defined(CONTINUO_NEON)
INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE Vec load(const Half* from) { return vcvt_f32_f16(load_as<float16x4_t>(from)); }
INLINE unsigned lanes_at_least(Vec a, Vec b) { return vaddvq_u32(vcgeq_f32(a, b) & uint32x4_t{1, 2, 4, 8}); }
#else
INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
INLINE Vec load(const Half* from) {
  Bits half = {from[0].bits, from[1].bits, from[2].bits, from[3].bits};
  Bits shifted = (half & 0x7fff) << 13, exponent = half & 0x7c00;
  Bits normal = shifted + (112u << 23);
  Bits subnormal = (Bits)((Vec)(normal + (1u << 23)) - 0x1p-14f);
  Bits magnitude = exponent == 0 ? subnormal : exponent == 0x7c00 ? shifted | 0x7f800000 : normal;
  return (Vec)(magnitude | (half & 0x8000) << 16);
}
INLINE unsigned lanes_at_least(Vec a, Vec b) {
  Ints set = a >= b;
  return (set[0] & 1) | (set[1] & 2) | (set[2] & 4) | (set[3] & 8);
}
#endif

INLINE Vec load(const BFloat* from) {
  typedef uint16_t Narrow __attribute__((vector_size(kLanes * 2)));
  return (Vec)(__builtin_convertvector(load_as<Narrow>(from), Bits) << 16);
}

// Rounds to bfloat16, with ties to even. The result is the upper half of each lane.
INLINE Bits nearest_bfloats(Vec v) { return v == v ? (Bits)v + 0x7fff + ((Bits)v >> 16 & 1) : (Bits)v | 0x400000; }

INLINE float widen(float x) { return x; }
INLINE float widen(BFloat x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
INLINE float widen(Half x) {
  Half lanes[kLanes] = {x};
  return load(lanes)[0];
}

INLINE void narrow(float x, float* to) { *to = x; }
INLINE void narrow(float x, BFloat* to) { to->bits = uint16_t(bit_cast<uint32_t>(x) >> 16); }  // for an x that fits
INLINE void narrow(float x, Half* to) {
#if defined(__F16C__)
  to->bits = _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(CONTINUO_NEON)
  to->bits = bit_cast<uint16_t>(__fp16(x));
#else
  uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000, bits = bit_cast<uint32_t>(std::fabs(x));
  if (std::isnan(x)) bits = 0x7e00;
  else if (std::fabs(x) >= 65520.0f) bits = 0x7c00;
  else if (std::fabs(x) < 0x1p-14f) bits = uint32_t(std::nearbyint(std::fabs(x) * 0x1p24f));
  else bits = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  to->bits = uint16_t(sign | bits);
#endif
}

template <int Distance, size_t... Lane>
INLINE Vec swap_lanes(Vec v, std::index_sequence<Lane...>) { return Vec{v[Lane ^ Distance]...}; }

template <int Distance = kLanes / 2, class Combine>
INLINE float reduce(Vec v, Combine combine) {
  v = combine(v, swap_lanes<Distance>(v, std::make_index_sequence<kLanes>{}));
  if constexpr (Distance > 1) return reduce<Distance / 2>(v, combine);
  else return v[0];
}
INLINE float sum_of(Vec v) { return reduce(v, [](Vec a, Vec b) { return a + b; }); }
INLINE float max_of(Vec v) { return reduce(v, [](Vec a, Vec b) { return max(a, b); }); }
INLINE float min_of(Vec v) { return reduce(v, [](Vec a, Vec b) { return min(a, b); }); }

// The larger magnitude in each lane. Unlike `max`, it lets no NaN go unseen.
INLINE Vec larger_magnitude(Vec a, Vec b) {
  Ints x = (Ints)abs(a), y = (Ints)abs(b);
  return (Vec)(x > y ? x : y);
}
INLINE float largest_magnitude(Vec v) { return reduce(v, [](Vec a, Vec b) { return larger_magnitude(a, b); }); }
INLINE float largest_magnitude(const float* values, int count) {  // of whole vectors
  Vec largest{};
  for (int i = 0; i < count; i += kLanes) largest = larger_magnitude(load(values + i), largest);
  return largest_magnitude(largest);
}

constexpr float kLog2E = 1.44269504f;

// 2^n, where `shifted` is n + kRounder.
INLINE Vec power_of_two(Vec shifted) { return (Vec)(((Bits)shifted + 127) << 23); }

// e^x for x <= 88; exactly 1 at 0. It is 0 below -64, which keeps slow subnormals out of later sums.
INLINE Vec exp(Vec x) {
  Vec shifted = fma(x, splat(kLog2E), splat(kRounder)), n = shifted - kRounder;
  Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));  // x - n ln 2, in two parts
  Vec series = splat(1.0f / 5040);
  UNROLL for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = fma(series, r, splat(term));
  return x < -64.0f ? Vec{} : series * power_of_two(shifted);
}

// The same within 4e-6, which is finer than the words that attention rounds it to.
INLINE Vec rough_exp(Vec x) {
  const Vec exponent = x * kLog2E, shifted = exponent + kRounder, n = shifted - kRounder;
  Vec series = splat(0.00958286f);
  UNROLL for (float term : {0.05590647f, 0.24024099f, 0.69312419f, 1.0f}) series = fma(series, exponent - n, splat(term));  // a minimax fit of 2^r
#if defined(CONTINUO_AVX512)
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-64.0f), _CMP_NLT_UQ), series, n);
#else
  return x < -64.0f ? Vec{} : series * power_of_two(shifted);
#endif
}

// Calls `body` with `count` as a compile-time constant, for 1 <= count <= Most.
template <int Most, class Body>
INLINE void with_constant(int count, Body&& body) {
  if constexpr (Most > 1)
    if (count < Most) return with_constant<Most - 1>(count, body);
  body(std::integral_constant<int, Most>{});
}

}  // namespace continuo
