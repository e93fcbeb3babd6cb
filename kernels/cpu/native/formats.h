// Every format of weights. The quantised ones have the names of their layouts in kernels/layouts.py.
#pragma once

#include <iterator>

#include "dense.h"
#include "format.h"
#include "fp8.h"
#include "quantized.h"
#include "rounding.h"
#include "words.h"

namespace continuo {

template <int Kinds>
using HalfScales = FloatScales<Half, 64, 32, Kinds>;

template <class Levels, class Scales, int Span = Scales::kGroup>
constexpr Format quantized(const char* name) { return Grouped<Quantized<Levels, Scales, Span>>::format(name); }

// Of several with one name, the first that the processor can run is used.
inline constexpr Format kFormats[] = {
    Dense<float>::format("float32"),
#if defined(CONTINUO_AVX512)
    Grouped<Compact>::format("compact"),
#endif
#if defined(CONTINUO_AVX512) || defined(CONTINUO_AVX2)
    Grouped<Words>::direct_format("words"),
#else
    Dense<Half>::format("float16"),
    Dense<BFloat>::format("bfloat16"),
#endif

    Grouped<Int8>::direct_format("int8"),
    Grouped<Fitted<6>>::format("int6"),
    Grouped<Fitted<5>>::format("int5"),
    Grouped<Fitted<4>>::format("int4"),

#if defined(CONTINUO_VNNI)
    Grouped<Fp8<BFloatDot, 128>>::format("fp8", kBFloatDots),
    Grouped<Fp8<BFloatDot, 32>>::format("fp8_32", kBFloatDots),
#endif
    Grouped<Fp8<FloatDot, 128>>::format("fp8"),
    Grouped<Fp8<FloatDot, 32>>::format("fp8_32"),
    quantized<E2M1, SmallScales<64, 32, 8, kNoBlock, E8M0>>("mxfp4"),
    quantized<E2M1, SmallScales<64, 16, 8, kRowBlock, E4M3>, 32>("nvfp4"),

    quantized<Uniform<8, 128>, HalfScales<1>>("q8_0"),
    quantized<Uniform<5, 16>, HalfScales<1>>("q5_0"),
    quantized<Uniform<4, 8>, HalfScales<1>>("q4_0"),
    quantized<Uniform<5, 0>, HalfScales<2>>("q5_1"),
    quantized<Uniform<4, 0>, HalfScales<2>>("q4_1"),
    quantized<Iq4, HalfScales<1>>("iq4_nl"),
    // These round activations by whole blocks, as llama.cpp does.
    quantized<Uniform<6, 32>, SmallScales<256, 16, 8, kStepBlock, Signed<8>>, 256>("q6_k"),
    quantized<Uniform<5, 0>, SmallScales<256, 32, 6, kStepBlock, Unsigned, Unsigned>, 256>("q5_k"),
    quantized<Uniform<4, 0>, SmallScales<256, 32, 6, kStepBlock, Unsigned, Unsigned>, 256>("q4_k"),
    quantized<Uniform<3, 4>, SmallScales<256, 16, 6, kStepBlock, Signed<6>>, 256>("q3_k"),
    quantized<Uniform<2, 0>, SmallScales<256, 16, 4, kStepBlock, Unsigned, Unsigned>, 256>("q2_k"),
    quantized<Iq4, SmallScales<256, 32, 6, kStepBlock, Signed<6>>, 256>("iq4_xs"),
};

struct FormatName { char text[16]; };

// An index into kFormats, or -1.
inline int find_format(const FormatName& name, Extension available) {
  for (int index = 0; index < int(std::size(kFormats)); index++)
    if (kFormats[index].needs <= available && !std::strcmp(kFormats[index].name, name.text)) return index;
  return -1;
}

}  // namespace continuo
