// The ways in which quantised formats store one step's scales and offsets. kernels/layouts.py says what they mean.
//
// Each has `kHasOffsets`, a `Header` for the panel, `decode` to fill a `Grid`, and `pack`, which writes into zeros.
#pragma once

#include "format.h"
#include "planes.h"
#include "simd.h"

namespace continuo {

struct NoHeader {
  static constexpr int kBytes = 0;
  static void pack(const PanelSource&, void*) {}
};

// A float or a Half for each group.
template <class T, int Step, int Group, int Kinds>
struct FloatScales {
  using Header = NoHeader;
  static constexpr int kStep = Step, kGroup = Group, kGroups = Step / Group;
  static constexpr bool kHasOffsets = Kinds == 2;

  T values[Kinds][kGroups][kPanel];

  INLINE void decode(const void*, Vec (&grid)[Kinds][kGroups][2]) const {
    UNROLL for (int kind = 0; kind < Kinds; kind++)
      UNROLL for (int i = 0; i < 2 * kGroups; i++) grid[kind][i / 2][i % 2] = load(values[kind][i / 2] + i % 2 * kLanes);
  }

  void pack(const PanelSource& source, int step) {
    for (int kind = 0; kind < Kinds; kind++)
      for (int group = 0; group < kGroups; group++)
        for (int column = 0; column < kPanel; column++)
          values[kind][group][column] = source.entry<T>(kind ? source.offsets : source.scales, Group, column, step * kGroups + group);
  }
};

// What a stored byte means. kBias is added to a value to store it.
struct Unsigned {
  static constexpr int kBias = 0;
  static INLINE Vec value(Bits byte) { return to_floats((Ints)byte); }
};

template <int Width>
struct Signed {
  static constexpr int kBias = 1 << (Width - 1);
  static INLINE Vec value(Bits byte) { return to_floats((Ints)byte - kBias); }
};

struct E8M0 : Unsigned {
  static INLINE Vec value(Bits byte) { return (Vec)(byte << 23); }  // 2^-127 becomes zero, which spares a subnormal
};

struct E4M3 : Unsigned {
  static INLINE Vec value(Bits byte) {
    const Vec as_normal = (Vec)(((byte & 0x7f) << 20) + (120u << 23));
    return (Vec)((Bits)min(as_normal, 2 * as_normal - 0x1p-6f) | byte >> 7 << 31);
  }
};

// What the small scales and offsets are multiplied by: nothing, a Half for the step, or a float for the whole row.
enum Block { kNoBlock, kStepBlock, kRowBlock };

template <int Kinds>
struct RowHeader {
  static constexpr int kBytes = Kinds * kPanel * sizeof(float);

  static void pack(const PanelSource& source, void* to) {
    for (int kind = 0; kind < Kinds; kind++)
      for (int column = 0; column < kPanel; column++)
        static_cast<float*>(to)[kind * kPanel + column] =
            source.entry<float>(kind ? source.block_offsets : source.block_scales, source.inputs, column, 0);
  }
};

// `Width` bits for each group's scale, and for its offset unless `Offset` is void.
template <int Step, int Group, int Width, Block B, class Scale, class Offset = void>
struct SmallScales {
  static constexpr bool kHasOffsets = !std::is_void_v<Offset>;
  static constexpr int kStep = Step, kGroup = Group, kGroups = Step / Group, kKinds = 1 + kHasOffsets;
  using Header = std::conditional_t<B == kRowBlock, RowHeader<kKinds>, NoHeader>;

  Planes<Width, kKinds * kGroups / 2> bytes;  // each lane has [kind][group][half]
  Half blocks[B == kStepBlock ? kKinds : 0][kPanel];

  INLINE void decode(const void* header, Vec (&grid)[kKinds][kGroups][2]) const {
    decode<Scale>(header, 0, grid[0]);
    if constexpr (kHasOffsets) decode<Offset>(header, 1, grid[1]);
  }

  void pack(const PanelSource& source, int step) {
    pack<Scale>(source, source.scales, source.block_scales, step, 0);
    if constexpr (kHasOffsets) pack<Offset>(source, source.offsets, source.block_offsets, step, 1);
  }

 private:
  template <class Number>
  INLINE void decode(const void* header, int kind, Vec (&to)[kGroups][2]) const {
    UNROLL for (int half = 0; half < 2; half++) {
      Vec block = splat(1);
      if constexpr (B == kStepBlock) block = load(blocks[kind] + half * kLanes);
      if constexpr (B == kRowBlock) block = load(static_cast<const float*>(header) + kind * kPanel + half * kLanes);
      UNROLL for (int group = 0; group < kGroups; group++) {
        const int index = (kind * kGroups + group) * 2 + half;
        to[group][half] = Number::value(bytes.get(index / 4) >> index % 4 * 8 & 0xff) * block;
      }
    }
  }

  template <class Number>
  void pack(const PanelSource& source, const void* by_group, const void* by_block, int step, int kind) {
#pragma GCC unroll 1
    for (int i = 0; i < 2 * kGroups; i++) {
      Bits values;
#pragma GCC unroll 1
      for (int lane = 0; lane < kLanes; lane++)
        values[lane] = uint8_t(source.entry<uint8_t>(by_group, Group, i % 2 * kLanes + lane, step * kGroups + i / 2) + Number::kBias);
      const int index = 2 * kind * kGroups + i;
      bytes.set(index / 4, values << index % 4 * 8);
    }
    if constexpr (B == kStepBlock)
      for (int column = 0; column < kPanel; column++) blocks[kind][column] = source.entry<Half>(by_block, Step, column, step);
  }
};

}  // namespace continuo
