// Every format of weights. The quantised ones have the names of their layouts in kernels/layouts.py.
#pragma once

#include <vector>

#include "amx.h"
#include "dense.h"
#include "format.h"
#include "fp8.h"
#include "quantized.h"
#include "rounding.h"
#include "words.h"

namespace continuo {

template <int Kinds>
using HalfScales = FloatScales<Half, 64, 32, Kinds>;

// The K types round activations by whole blocks, as llama.cpp does.
template <class Levels, int Group, int Width, class Scale, class Offset = void>
using KType = Quantized<Levels, SmallScales<256, Group, Width, kStepBlock, Scale, Offset>, 256>;

using Mxfp4 = Quantized<E2M1, SmallScales<64, 32, 8, kNoBlock, E8M0>>;
using Nvfp4 = Quantized<E2M1, SmallScales<64, 16, 8, kRowBlock, E4M3>, 32>;

// Calls `add` with each format. Of several with one name, the last that the processor can run is used.
template <class Add>
void list_formats(Add add) {
  auto grouped = [&](auto codec, const char* name, Extension needs = kNoExtension) {
    using Codec = decltype(codec);
    add(Grouped<Codec>::format(name, needs));
#if defined(CONTINUO_EXTENSIONS)
    using S = typename Codec::Shape;
    // AMX has no float32, and gains nothing on groups of 16.
    if constexpr (S::kPerLane > 1 && S::kGroup >= 32) add(on_amx<Codec>(Grouped<Codec>::format(name)));
#endif
  };

  add(Dense<float>::format("float32"));
#if defined(CONTINUO_AVX512)
  add(Grouped<Compact>::format("compact"));
#endif
#if defined(CONTINUO_AVX512) || defined(CONTINUO_AVX2)
  add(Grouped<Words>::direct_format("words"));
#else
  add(Dense<Half>::format("float16"));
  add(Dense<BFloat>::format("bfloat16"));
#endif

  add(Grouped<Int8>::direct_format("int8"));
  grouped(Fitted<6>{}, "int6");
  grouped(Fitted<5>{}, "int5");
  grouped(Fitted<4>{}, "int4");

  grouped(Fp8<FloatDot, 128>{}, "fp8");
  grouped(Fp8<FloatDot, 32>{}, "fp8_32");
  grouped(Mxfp4{}, "mxfp4");
  grouped(Nvfp4{}, "nvfp4");

  grouped(Quantized<Uniform<8, 128>, HalfScales<1>>{}, "q8_0");
  grouped(Quantized<Uniform<5, 16>, HalfScales<1>>{}, "q5_0");
  grouped(Quantized<Uniform<4, 8>, HalfScales<1>>{}, "q4_0");
  grouped(Quantized<Uniform<5, 0>, HalfScales<2>>{}, "q5_1");
  grouped(Quantized<Uniform<4, 0>, HalfScales<2>>{}, "q4_1");
  grouped(Quantized<Iq4, HalfScales<1>>{}, "iq4_nl");
  grouped(KType<Uniform<6, 32>, 16, 8, Signed<8>>{}, "q6_k");
  grouped(KType<Uniform<5, 0>, 32, 6, Unsigned, Unsigned>{}, "q5_k");
  grouped(KType<Uniform<4, 0>, 32, 6, Unsigned, Unsigned>{}, "q4_k");
  grouped(KType<Uniform<3, 4>, 16, 6, Signed<6>>{}, "q3_k");
  grouped(KType<Uniform<2, 0>, 16, 4, Unsigned, Unsigned>{}, "q2_k");
  grouped(KType<Iq4, 32, 6, Signed<6>>{}, "iq4_xs");

#if defined(CONTINUO_EXTENSIONS)
  grouped(Fp8<BFloatDot, 128>{}, "fp8", kBFloatDots);
  grouped(Fp8<BFloatDot, 32>{}, "fp8_32", kBFloatDots);
  add(AmxCompact::format("compact"));
  Format int8 = on_amx<Int8, false>(Grouped<Int8>::direct_format("int8"));
  int8.packed.most_rows = Grouped<Int8>::kLowRows;
  add(int8);
#endif
}

inline const std::vector<Format> kFormats = [] {
  std::vector<Format> formats;
  list_formats([&](const Format& format) { formats.push_back(format); });
  return formats;
}();

struct FormatName { char text[16]; };

// An index into kFormats, or -1.
inline int find_format(const FormatName& name, Extension available) {
  for (int index = int(kFormats.size()) - 1; index >= 0; index--)
    if (kFormats[index].needs <= available && !std::strcmp(kFormats[index].name, name.text)) return index;
  return -1;
}

}  // namespace continuo
