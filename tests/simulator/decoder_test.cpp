// Each weight-only decoder gives the value of every code, in every place of a prepacked word.
#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <utility>

#include "narrowcast/formats/panels.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "narrowcast/kernels/matmul/weights/decoders.hpp"

namespace narrowcast {
namespace {

using kernels::Decoding;

// `Decode::pair` must not depend on the word's other codes, so they are all ones.
template <Decoding D, DType T>
void check_every_code(const void* /*args*/) {
  using Decode = kernels::Decoder<D, T>;
  constexpr Format kFormat = kernels::facts_of(D).format;
  constexpr formats::UnitOrder kOrder{kFormat};
  constexpr uint32_t kBits = formats::code_bits(kFormat);
  constexpr uint32_t kOnes = (1U << kBits) - 1;
  device::wait_for_inputs();
  alignas(16) static std::array<uint32_t, Decode::kTableWords> table;
  Decode::fill_table(table.data(), device::block_size(), kFormat);
  device::barrier();
  if (device::thread_index() != 0) return;
  for (uint32_t code = 0; code <= kOnes; ++code) {
    const std::array codes{code, (code * 5 + 3) & kOnes};
    for (uint32_t pair = 0; pair < kOrder.pairs(); ++pair) {
      const uint32_t word =
          ~kOrder.spread(pair, kOnes << kBits | kOnes) | kOrder.spread(pair, codes[1] << kBits | codes[0]);
      uint32_t halves = 0;
      if constexpr (D == Decoding::banked_table) {
        halves = Decode::pair(word, static_cast<int>(pair), table.data()).bits;
      } else {
        halves = Decode::pair(word, static_cast<int>(pair)).bits;
      }
      for (const uint32_t half : {0, 1}) {
        const float value = formats::to_float(T, halves >> 16 * half & 0xFFFF);
        ASSERT_THAT(std::ldexp(value, Decode::kScaleUp + Decode::kEpilogueExponent),
                    ::testing::NanSensitiveFloatEq(formats::decode(kFormat, codes.at(half))))
            << name(kFormat) << " code " << codes.at(half) << " in pair " << pair << " to " << name(T);
      }
    }
  }
}

TEST(Decoders, GiveEveryCodesValue) {
  const auto check = []<size_t... Index>(const device::Isa& isa, std::index_sequence<Index...>) {
    for (const simulator::Entry entry : {check_every_code<kernels::kDecodings[Index], DType::bf16>...,
                                         check_every_code<kernels::kDecodings[Index], DType::fp16>...}) {
      EXPECT_EQ(simulator::run(isa, entry, nullptr, 1, isa.wave_size), "");
    }
  };
  constexpr auto kEach = std::make_index_sequence<std::size(kernels::kDecodings)>();
  check({.wave_size = 32, .ptx = true, .ptx_fp8 = true}, kEach);
  check({.wave_size = 64}, kEach);
}

}  // namespace
}  // namespace narrowcast
