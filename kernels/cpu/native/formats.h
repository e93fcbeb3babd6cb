// Every format of weights. The quantised ones have the names of their layouts in kernels/layouts.py.
#pragma once

#include <vector>

#include "amx.h"
#include "dense.h"
#include "format.h"
#include "fp8.h"
#include "lossless.h"
#include "quantized.h"
#include "rounding.h"
#include "winograd.h"
#include "words.h"

namespace continuo {

template <int Kinds>
using HalfScales = FloatScales<Half, 64, 32, Kinds>;

// The K types round activations by whole blocks, as llama.cpp does.
template <class Levels, int Group, int Width, class Scale, class Offset = void>
using KType = Quantized<Levels, SmallScales<256, Group, Width, kStepBlock, Scale, Offset>, 256>;

using Mxfp4 = Quantized<E2M1, SmallScales<64, 32, 8, kNoBlock, E8M0>>;
using Nvfp4 = Quantized<E2M1, SmallScales<64, 16, 8, kRowBlock, E4M3>, 32>;

template <class Codec, bool HasEveryPackedTile = true>
void add_grouped(std::vector<Format>& formats, const char* name, Extension needs = kNoExtension) {
  formats.push_back(Grouped<Codec>::template format<HasEveryPackedTile>(name, needs));
#if defined(CONTINUO_EXTENSIONS)
  // AMX has no float32, and gains nothing on groups of 16.
  if constexpr (Codec::Shape::kPerLane > 1 && Codec::Shape::kGroup >= 32) formats.push_back(on_amx<Codec>(formats.back()));
#endif
}

// Of several formats with one name, the last that the processor can run is used.
inline const std::vector<Format> kFormats = [] {
  std::vector<Format> all{Dense<float>::format("float32"), Dense<Half>::format("float16"), Dense<BFloat>::format("bfloat16")};
#if defined(CONTINUO_AVX512)
  all.push_back(Lossless::format("lossless"));
  all.push_back(Grouped<Compact>::format("compact"));
#endif
#if defined(CONTINUO_AVX512) || defined(CONTINUO_AVX2)
  all.push_back(Grouped<Words>::direct_format("words"));
#endif
#if defined(CONTINUO_VNNI)
  __builtin_cpu_init();
  if (__builtin_cpu_is("amd")) {
    all.push_back(WinogradTiles::on<Compact>(Grouped<Compact>::format("compact")));
    all.push_back(WinogradTiles::on<Words>(Grouped<Words>::direct_format("words")));
  }
#endif

  all.push_back(Grouped<Int8>::direct_format("int8"));
  add_grouped<Fitted<6>>(all, "int6");
  add_grouped<Fitted<5>>(all, "int5");
  add_grouped<Fitted<4>>(all, "int4");

  add_grouped<Fp8<FloatDot, 128>, false>(all, "fp8");
  add_grouped<Fp8<FloatDot, 32>, false>(all, "fp8_32");
  add_grouped<Mxfp4>(all, "mxfp4");
  add_grouped<Nvfp4>(all, "nvfp4");

  add_grouped<Quantized<Uniform<8, 128>, HalfScales<1>>>(all, "q8_0");
  add_grouped<Quantized<Uniform<5, 16>, HalfScales<1>>, false>(all, "q5_0");
  add_grouped<Quantized<Uniform<4, 8>, HalfScales<1>>>(all, "q4_0");
  add_grouped<Quantized<Uniform<5, 0>, HalfScales<2>>, false>(all, "q5_1");
  add_grouped<Quantized<Uniform<4, 0>, HalfScales<2>>>(all, "q4_1");
  add_grouped<Quantized<Iq4, HalfScales<1>>, false>(all, "iq4_nl");
  add_grouped<KType<Uniform<6, 32>, 16, 8, Signed<8>>>(all, "q6_k");
  add_grouped<KType<Uniform<5, 0>, 32, 6, Unsigned, Unsigned>>(all, "q5_k");
  add_grouped<KType<Uniform<4, 0>, 32, 6, Unsigned, Unsigned>>(all, "q4_k");
  add_grouped<KType<Uniform<3, 4>, 16, 6, Signed<6>>, false>(all, "q3_k");
  add_grouped<KType<Uniform<2, 0>, 16, 4, Unsigned, Unsigned>, false>(all, "q2_k");
  add_grouped<KType<Iq4, 32, 6, Signed<6>>, false>(all, "iq4_xs");

#if defined(CONTINUO_EXTENSIONS)
  add_grouped<Fp8<BFloatDot, 128>>(all, "fp8", kBFloatDots);
  add_grouped<Fp8<BFloatDot, 32>, false>(all, "fp8_32", kBFloatDots);
  all.push_back(AmxCompact::format("compact"));
  all.push_back(on_amx<Int8, false>(Grouped<Int8>::direct_format("int8")));
#endif
  return all;
}();

struct FormatName { char text[16]; };

// An index into kFormats, or -1.
inline int find_format(const FormatName& name, Extension available) {
  for (int index = int(kFormats.size()) - 1; index >= 0; index--)
    if (kFormats[index].needs <= available && !std::strcmp(kFormats[index].name, name.text)) return index;
  return -1;
}

}  // namespace continuo
