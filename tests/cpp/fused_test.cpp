// RMSNorm and the gates: their y against the reference's, and their bytes against those of their own y.
#include <gmock/gmock.h>

#include <cmath>
#include <functional>

#include "narrowcast/formats/scalar.hpp"
#include "tests/cpp/harness.hpp"
#include "tests/cpp/random_cases.hpp"

namespace narrowcast::test {
namespace {

using ::testing::HasSubstr;

Values moderate(Random& random, DType dtype, int64_t count, float size) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random.between(-1000000, 1000000)) * 1e-6F * size;
  return Values::of(dtype, values);
}

// Of the type, at this value.
double last_place(DType dtype, float value) {
  if (dtype == DType::fp16) return std::ldexp(1, std::max(std::ilogb(value), -14) - 10);
  return std::ldexp(1, std::max(std::ilogb(value), -126) - (dtype == DType::bf16 ? 7 : 23));
}

class Fused : public OnDevice {
 protected:
  Random random{GTEST_FLAG_GET(random_seed) * 16U + device().index};

  void add_prologue(Case& call, const std::function<Values(DType, int64_t)>& values) {
    const DType dtype = call.x.dtype;
    const int64_t count = element_count(call.shape);
    if (random.one_in(2)) {
      call.gate = random.pick({Activation::silu, Activation::silu, Activation::gelu, Activation::gelu_tanh,
                               Activation::relu2, Activation::swiglu});
      if (call.gate == Activation::swiglu) call.swiglu = {.alpha = 1.702F, .limit = 7, .up_offset = 1};
      call.x = values(dtype, 2 * count);
      return;
    }
    call.x = values(dtype, count);
    call.norm_weight = values(random.pick({dtype, DType::fp32}), call.shape.back());
    if (random.one_in(2)) call.residual = values(dtype, count);
    call.weight_offset = random.pick({0.0F, 1.0F});
    call.eps = random.pick({0.0F, 1e-6F, 3.0F});
  }
};

TEST_P(Fused, BytesAreThoseOfItsOwnY) {
  for (int done = 0; done < 250;) {
    Case call = random.call();
    const bool is_static = call.scale.dtype != DType::none || call.scale_value;
    if (call.x_scale || (call.scheme.block.rows != 1 && !is_static)) continue;
    if (call.scheme.two_level() && !call.global_scale) call.global_scale = 0.01F;
    call.amax = call.channel_scale = {};
    const bool extremes = random.one_in(3);
    add_prologue(call, [&](DType dtype, int64_t count) {
      return extremes ? random.values(dtype, count, true) : moderate(random, dtype, count, 4);
    });
    ASSERT_TRUE(quantizes_its_y(device(), call)) << ", case " << done;
    ++done;
  }
}

TEST_P(Fused, YIsWithinItsBound) {
  for (int round = 0; round < 60; ++round) {
    const DType dtype = random.pick({DType::bf16, DType::fp16, DType::fp32});
    Case call{random.pick({presets::fp8_token, presets::fp8_group128}),
              {3, random.pick({1, 77, 512, 1368, 4096, 17000})},
              {dtype}};
    if (random.one_in(4)) call.num_rows = 2;
    const float size = random.pick({0.01F, 3.0F, 20.0F});
    add_prologue(call, [&](DType type, int64_t count) { return moderate(random, type, count, size); });
    ASSERT_TRUE(quantizes_its_y(device(), call));
    const Result actual = run_quantize(device(), call);
    const Result expected = run_quantize(Device::cpu(), call);
    ASSERT_TRUE(same_bytes(actual.residual, expected.residual)) << call;
    const std::vector<float> x = floats_of(dtype, call.x.bytes);
    const std::vector<float> y = floats_of(dtype, actual.y);
    const std::vector<float> exact = floats_of(dtype, expected.y);
    const int64_t k = call.shape.back();
    for (int64_t i = 0; i < call.num_rows.value_or(3) * k; ++i) {
      double bound = last_place(dtype, exact[i]) * (dtype == DType::fp32 && !call.gate ? 7.5 : 1);
      if (call.gate) {
        const double up = std::fabs(x[i + i / k * k + k]) + call.swiglu.up_offset;
        bound += 0x1p-21 * std::max<double>(std::fabs(x[i + i / k * k]) * up, std::fabs(exact[i]));
      }
      ASSERT_TRUE(y[i] == exact[i] || std::fabs(y[i] - exact[i]) <= bound ||
                  (std::isnan(y[i]) && std::isnan(exact[i])))
          << y[i] << " is not " << exact[i] << " for " << call;
    }
  }
}

TEST_P(Fused, TheNormDoesNotDependOnTheKernelOrTheOtherRows) {
  for (const int64_t k : {1368, 4096, 8200}) {
    Case call{presets::fp8_token, {5, k}, moderate(random, DType::fp16, 5 * k, 4)};
    call.norm_weight = moderate(random, DType::fp32, k, 4);
    const Bytes whole = run_quantize(device(), call).y;
    call.shape[0] = 1;
    for (const int64_t offset : {0, 1}) {
      call.x_placement.offset = offset;
      call.scheme = offset == 0 ? presets::mxfp8 : presets::int4_group128;
      EXPECT_TRUE(same_bytes(run_quantize(device(), call).y, Bytes(whole.begin(), whole.begin() + 2 * k)));
    }
  }
}

// Another order of the sum would change about one value in several thousand.
TEST_P(Fused, ShortRowsAreAddedAsOtherKernelsAddThem) {
  for (const int64_t k : {24, 128, 200, 256}) {
    Case call{presets::int8_group128, {300, k}, moderate(random, DType::fp16, 300 * k, 4)};
    call.norm_weight = moderate(random, DType::fp16, k, 4);
    const Result tuned = run_quantize(device(), call);
    call.choices.general = true;
    const Result general = run_quantize(device(), call);
    EXPECT_TRUE(same_bytes(tuned.y, general.y)) << call;
    EXPECT_TRUE(same_bytes(tuned, general)) << call;
  }
}

TEST_P(Fused, SwiGluClampsTheGateFromAboveAndTheUpProjectionFromBothSides) {
  Case call{presets::fp8_token,
            {1, 6},
            Values::of(DType::fp32, {100, 100, -100, 1, NAN, 1, 100, -100, 1, 2, 1, NAN})};
  call.gate = Activation::swiglu;
  call.swiglu = {.alpha = 1.702F, .limit = 7, .up_offset = 1};
  const auto near = [](float value) { return ::testing::FloatNear(value, 2e-5F); };
  EXPECT_THAT(floats_of(DType::fp32, run_quantize(device(), call).y),
              ::testing::ElementsAre(near(55.999625F), near(-41.999719F), near(0), near(2.5373873F),
                                     ::testing::IsNan(), ::testing::IsNan()));
}

TEST_P(Fused, TheNormsWeightMayBeWiderThanItsInput) {
  Case call{presets::fp8_token, {2, 64}, Values::of(DType::bf16, std::vector<float>(128, 1))};
  call.norm_weight = Values::of(DType::fp32, std::vector<float>(64, 1.5F));
  call.eps = 0;
  const Result result = run_quantize(device(), call);
  EXPECT_EQ(result.scales(), std::vector<float>(2, 1.5F / 448));
  EXPECT_EQ(result.data, Bytes(128, 0x7E));
}

INSTANTIATE_TEST_SUITE_P(, Fused, ::testing::ValuesIn(all_devices()), device_name);

TEST(FusedArguments, WhatCannotBeFusedIsRefused) {
  const auto refusal = [](const Scheme& scheme, auto change) -> std::string {
    Case call{scheme, {2, 16}, Values::of(DType::bf16, std::vector<float>(32, 1))};
    call.norm_weight = Values::of(DType::bf16, std::vector<float>(16, 1));
    change(call);
    try {
      run_quantize(Device::cpu(), call);
    } catch (const std::runtime_error& error) {
      return error.what();
    }
    return "no error";
  };
  EXPECT_THAT(refusal(presets::fp8_tensor, [](Case&) {}), HasSubstr("pass scale"));
  EXPECT_THAT(refusal(presets::fp8_block128, [](Case&) {}), HasSubstr("(128, 128) spans rows"));
  EXPECT_THAT(refusal(presets::nvfp4, [](Case&) {}), HasSubstr("pass global_scale"));
  EXPECT_THAT(refusal(presets::fp8_token, [](Case& call) { call.eps = -1; }), HasSubstr("eps is -1"));
  EXPECT_THAT(refusal(presets::fp8_token, [](Case& call) { call.norm_weight.dtype = DType::fp16; }),
              HasSubstr("weight is fp16"));
  EXPECT_THAT(refusal(presets::fp8_token, [](Case& call) { call.channel_scale = call.norm_weight; }),
              HasSubstr("belong to quantize"));
}

}  // namespace
}  // namespace narrowcast::test
