// Vectors of bytes that use only their lowest bits, stored in just those bits.
#pragma once

#include "simd.h"

namespace continuo {

// A width is cut into planes of 8, 4, 2 or 1 bits, so that a shift and a mask take out each.
template <int Width, int Count>
struct Planes {
  static constexpr int kLowWidth = Width >= 8 ? 8 : Width >= 4 ? 4 : 2, kHighWidth = Width - kLowWidth;
  static constexpr int kLowVectors = Count * kLowWidth / 8;
  static_assert(Count * kLowWidth % 8 == 0 && Count * kHighWidth % 8 == 0);

  Bits stored[Count * Width / 8];

  INLINE Bits get(int index) const {
    Bits low = plane<kLowWidth, 0>(stored, index);
    if constexpr (kHighWidth > 0) return low | plane<kHighWidth, kLowWidth>(stored + kLowVectors, index);
    else return low;
  }

  // The planes start as zeros.
  INLINE void set(int index, Bits bytes) {
    stored[index * kLowWidth / 8] |= (bytes & mask(kLowWidth)) << index * kLowWidth % 8;
    if constexpr (kHighWidth > 0)
      stored[kLowVectors + index * kHighWidth / 8] |= (bytes >> kLowWidth & mask(kHighWidth)) << index * kHighWidth % 8;
  }

 private:
  static constexpr uint32_t mask(int width) { return ((1u << width) - 1) * 0x01010101u; }

  template <int PlaneWidth, int LowestBit>
  static INLINE Bits plane(const Bits* vectors, int index) {
    const int shift = index * PlaneWidth % 8 - LowestBit;
    const Bits all = vectors[index * PlaneWidth / 8];
    return (shift >= 0 ? all >> shift : all << -shift) & mask(PlaneWidth) << LowestBit;
  }
};

// Replaces each byte, which is below 16, with that entry of the table.
INLINE Bits look_up(const int8_t* table, Bits bytes) {
#if defined(CONTINUO_AVX512)
  return (Bits)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, load_as<__m128i>(table)), (__m512i)bytes);
#elif defined(CONTINUO_AVX2)
  return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(table)), (__m256i)bytes);
#elif defined(CONTINUO_NEON)
  return (Bits)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)bytes);
#else
  Bytes found = (Bytes)bytes;
  for (int i = 0; i < 4 * kLanes; i++) found[i] = table[found[i]];
  return (Bits)found;
#endif
}

}  // namespace continuo
