// Products whose answers are known, and that other libraries got wrong. Each runs under every plan.
#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <numbers>

#include "narrowcast/formats/scalar.hpp"
#include "tests/cpp/products.hpp"

namespace narrowcast::test {
namespace {

using presets::fp8_block128;
using presets::fp8_group128;
using presets::fp8_tensor;
using presets::fp8_token;
using presets::int8_token;
using ::testing::AllOf;
using ::testing::HasSubstr;

class LinearValues : public KnownProducts {};

TEST_P(LinearValues, GapsBetweenRowsAreNotRead) {
  Product product{Side::of(fp8_tensor, {4, 256}, kOnes), Side::of(fp8_tensor, {8, 256}, kOnes)};
  product.a.placement.gap = 128;  // poison is NaN
  expect(product, all(256));
}

TEST_P(LinearValues, StoresAreMaskedAlongN) {
  const auto rows = [](int64_t row, int64_t) { return static_cast<float>(1 << row); };
  for (const int gap : {0, 7}) {
    expect(
        {Side::of(fp8_token, {4, 64}, rows), Side::of(fp8_token, {33, 64}, kOnes), {}, DType::bf16, {0, gap}},
        [&](int64_t row, int64_t) { return 64 * rows(row, 0); });
  }
}

TEST_P(LinearValues, AShardMayEndInsideAScaleBlock) {
  const auto scales = [](int64_t row, int64_t) { return static_cast<float>(row + 1); };
  expect({Side::of(fp8_group128, {2, 128}, kOnes), Side::of(fp8_block128, {576, 128}, kOnes, scales)},
         [&](int64_t, int64_t column) { return 128 * scales(column / 128, 0); });
}

TEST_P(LinearValues, EachSliceOfKHasItsOwnScales) {
  const auto scales = [](int64_t, int64_t column) { return static_cast<float>(1 << column); };
  expect({Side::of(fp8_group128, {3, 512}, kOnes, scales), Side::of(fp8_block128, {16, 512}, kOnes, scales)},
         all(10880));
}

TEST_P(LinearValues, SlicesOfKNeedNotBeEqual) {
  const int64_t k = size(12800, 1408);
  expect({Side::of(fp8_group128, {8, k}, kOnes), Side::of(fp8_block128, {size(128, 8), k}, kOnes)},
         all(static_cast<float>(k)));
}

TEST_P(LinearValues, ScalesFollowTheRows) {
  const auto scales = [](int64_t row, int64_t) { return row < 128 ? 2.0F : 4.0F; };
  expect(
      {Side::of(fp8_group128, {256, 128}, kOnes, scales), Side::of(fp8_block128, {size(128, 8), 128}, kOnes)},
      [&](int64_t row, int64_t) { return 128 * scales(row, 0); });
}

TEST_P(LinearValues, SmallTermsSurviveALargeOne) {
  if (is_simulated(device())) GTEST_SKIP() << "the simulator's accumulator is not short";
  const Side side = Side::of(fp8_tensor, {16, 8192}, [](int64_t, int64_t k) { return k == 0 ? 256 : 0.5F; });
  expect({side, side}, all(67583.75F), 1e-3);
}

TEST_P(LinearValues, LongSumsOfPositiveTermsStayAccurate) {
  if (is_simulated(device())) GTEST_SKIP() << "the simulator's accumulator is not short";
  Random random(1);
  const auto uniform = [&](int64_t, int64_t) { return static_cast<float>(random.between(0, 44799)) / 100; };
  const Product product{Side::of(fp8_tensor, {32, 16384}, uniform, all(1.0F / 448)),
                        Side::of(fp8_tensor, {64, 16384}, uniform, all(1.0F / 448))};
  expect_product(device(), product, PlacedProduct(Device::cpu(), product).run(), 1e-3);
}

TEST_P(LinearValues, Int8SumsDoNotOverflow) {
  if (is_simulated(device())) GTEST_SKIP() << "too slow to simulate";
  for (const int64_t k : {130944, 131072, 262144}) {
    const Side side = Side::of(int8_token, {4, k}, all(-128));
    expect({side, side}, all(16384.0F * static_cast<float>(k)));
  }
}

TEST_P(LinearValues, LayersThatFitNoTile) {
  if (is_simulated(device())) GTEST_SKIP() << "too slow to simulate";
  Random random(2);
  for (const auto& [n, k] : {std::pair{32, 10944}, {192, 1368}, {576, 1368}}) {
    const Product product{small_integers(random, fp8_group128, {19, k}),
                          small_integers(random, fp8_block128, {n, k})};
    expect_product(device(), product, PlacedProduct(Device::cpu(), product).run());
  }
}

TEST_P(LinearValues, EveryRunGivesTheSameBytes) {
  if (is_simulated(device()) || !device().is_gpu()) GTEST_SKIP() << "runs one thread at a time";
  Random random(3);
  const auto any = [&](int64_t, int64_t) { return static_cast<float>(random.between(-4000, 4000)) / 100; };
  const Product product{Side::of(fp8_group128, {16, 3584}, any, any),
                        Side::of(fp8_block128, {512, 3584}, any, any)};
  const PlacedProduct placed(device(), product);
  const std::vector<LinearPlan> plans = placed.survey().plans;
  for (const LinearPlan& plan : plans) {
    const std::vector<float> first = placed.run(plan);
    for (int run = 0; run < (plan == plans[0] ? 100 : 5); ++run)
      ASSERT_EQ(placed.run(plan), first) << name(plan);
  }
}

TEST_P(LinearValues, EmptyOperands) {
  expect({Side::of(fp8_token, {0, 4096}, kOnes), Side::of(fp8_token, {8, 4096}, kOnes)}, kOnes);
  expect({Side::of(fp8_token, {8, 64}, kOnes), Side::of(fp8_token, {0, 64}, kOnes)}, kOnes);
  expect({.a = Side::of(fp8_group128, {3, 0}, kOnes),
          .w = Side::of(fp8_block128, {2, 0}, kOnes),
          .bias = Values::of(DType::fp32, {5, 5})},
         all(5));
}

TEST_P(LinearValues, NanStaysInItsRow) {
  const auto scales = [](int64_t row, int64_t) { return row == 1 ? NAN : 1.0F; };
  for (const DType dtype : {DType::bf16, DType::e4m3, DType::e4m3fnuz, DType::e5m2, DType::int8}) {
    Product product{
        Side::of(fp8_token, {3, 16}, kOnes, scales), Side::of(fp8_token, {16, 16}, kOnes), {}, dtype};
    product.options.activation = dtype == DType::bf16 ? Activation::gelu : Activation::relu;
    const float nan = dtype == DType::int8 ? 0 : NAN;
    expect(product, [=](int64_t row, int64_t) { return row == 1 ? nan : 16; });
  }
}

TEST_P(LinearValues, Activations) {
  const auto x = [](int64_t row, int64_t column) {
    return row == 0 ? static_cast<float>(column - 64) / 7
                    : std::ldexp(column % 2 == 0 ? -1.0F : 1.0F, static_cast<int>(column) - 64);
  };
  const auto expect_function = [&](Activation activation, double (*function)(double)) {
    for (const int64_t row : {0, 1}) {
      Product product{Side::of(DType::e4m3, {1, 16}, [](int64_t, int64_t k) { return k == 0 ? 1.0F : 0.0F; }),
                      Side::of(fp8_token, {128, 16}, kOnes, [&](int64_t n, int64_t) { return x(row, n); })};
      product.options.activation = activation;
      expect(
          product, [&](int64_t, int64_t n) { return static_cast<float>(function(x(row, n))); }, 5e-7, 5e-7);
    }
  };
  expect_function(Activation::silu, [](double v) { return v * (1 + std::tanh(v / 2)) / 2; });
  expect_function(Activation::gelu, [](double v) { return v * (1 + std::erf(v / std::numbers::sqrt2)) / 2; });
  expect_function(Activation::gelu_tanh, [](double v) {
    return v * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v))) / 2;
  });
}

TEST_P(LinearValues, TheGateIsActivatedAndTheUpProjectionIsNot) {
  Product product{Side::of(fp8_tensor, {2, 16}, kOnes), Side::of(fp8_tensor, {16, 16}, kOnes, all(0.125F)),
                  Side::of(fp8_tensor, {16, 16}, kOnes, all(-1))};
  product.options = {.activation = Activation::silu, .scale = 0.5F, .scale_up = 2};
  expect(product, all(-32 / (1 + std::exp(-1.0F))), 1e-6);
}

TEST_P(LinearValues, Relu2SquaresWhatIsPositive) {
  const auto x = [](int64_t n, int64_t) { return static_cast<float>(n - 8); };
  Product product{Side::of(fp8_tensor, {2, 16}, kOnes, all(0.0625F)),
                  Side::of(fp8_token, {16, 16}, kOnes, x)};
  product.options.activation = Activation::relu2;
  expect(product, [&](int64_t, int64_t n) { return n < 8 ? 0 : x(n, 0) * x(n, 0); });
}

TEST_P(LinearValues, SwiGluClampsTheGateFromAboveAndTheUpProjectionFromBothSides) {
  static constexpr std::array<float, 8> kSums{-100, -7.5, -1, 0, 2, 7, 100, NAN};
  const auto gate = [](int64_t n, int64_t) { return kSums.at(n / 8); };
  const auto up = [](int64_t n, int64_t) { return kSums.at(n % 8); };
  const auto expected = [&](int64_t, int64_t n) {
    const double g = gate(n, 0) > 7 ? 7 : gate(n, 0);
    const double u = std::fabs(up(n, 0)) > 7 ? std::copysign(7, up(n, 0)) : up(n, 0);
    return static_cast<float>(g * (1 + std::tanh(1.702F * g / 2)) / 2 * (u + 1));
  };
  for (const bool weight_only : {false, true}) {
    Product product{weight_only ? Side::of(DType::bf16, {3, 16}, all(0.0625F))
                                : Side::of(fp8_tensor, {3, 16}, kOnes, all(0.0625F)),
                    Side::of(fp8_token, {64, 16}, kOnes, gate), Side::of(fp8_token, {64, 16}, kOnes, up)};
    product.w.prepacked = product.w_up->prepacked = weight_only;
    product.options = {.activation = Activation::swiglu,
                       .swiglu = {.alpha = 1.702F, .limit = 7, .up_offset = 1}};
    expect(product, expected, 1e-6, 1e-6);
  }
}

INSTANTIATE_TEST_SUITE_P(, LinearValues, ::testing::ValuesIn(all_devices()), device_name);

std::string refusal(const Product& product) {
  try {
    PlacedProduct(Device::cpu(), product).run();
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "no error";
}

TEST(LinearArguments, MisfitsAreRefusedWithBothShapesAndSchemes) {
  const Side a = Side::of(fp8_token, {4, 64}, kOnes);
  const Side w = Side::of(fp8_token, {8, 64}, kOnes);
  EXPECT_THAT(refusal({a, Side::of(fp8_block128, {8, 32}, kOnes)}),
              AllOf(HasSubstr("a is [4, 64] e4m3 with fp32 scales in blocks of (1, -1)"),
                    HasSubstr("w is [8, 32] e4m3 with fp32 scales in blocks of (128, 128)"),
                    HasSubstr("last dimensions")));
  EXPECT_THAT(refusal({a, Side::of(DType::bf16, {8, 64}, kOnes)}), HasSubstr("must be quantized"));
  EXPECT_THAT(refusal({Side::of(DType::fp32, {4, 64}, kOnes), w}),
              HasSubstr("a must be fp16, bf16 or quantized"));
  EXPECT_THAT(refusal({Side::of(fp8_token, {2, 4, 64}, kOnes), Side::of(fp8_token, {3, 8, 64}, kOnes)}),
              HasSubstr("batch dimensions"));
  EXPECT_THAT(refusal({a, w, Side::of(fp8_tensor, {8, 64}, kOnes)}),
              AllOf(HasSubstr("w_up is [8, 64] e4m3"), HasSubstr("one shape and one scheme")));
  EXPECT_THAT(refusal({.a = a, .w = w, .bias = Values::of(DType::fp32, {1, 2})}),
              HasSubstr("bias has shape [2]"));
  EXPECT_THAT(refusal({.a = a, .w = w, .options = {.scale_up = 2}}), HasSubstr("belong to gated_linear"));
  EXPECT_THAT(refusal({.a = a, .w = w, .options = {.out_scale_value = 2}}), HasSubstr("FP8 or int8 output"));
  EXPECT_THAT(refusal({.a = a, .w = w, .out_dtype = DType::int32}), HasSubstr("out is int32"));
}

TEST(LinearArguments, SwiGluNeedsAGateAndSoundNumbers) {
  const Side side = Side::of(fp8_token, {8, 64}, kOnes);
  const auto gated = [&](Activation activation, SwiGlu swiglu) {
    return refusal(
        {.a = side, .w = side, .w_up = side, .options = {.activation = activation, .swiglu = swiglu}});
  };
  EXPECT_THAT(refusal({.a = side, .w = side, .options = {.activation = Activation::swiglu}}),
              HasSubstr("use gated_linear"));
  EXPECT_THAT(gated(Activation::silu, {.limit = 7}), HasSubstr("need Activation::swiglu"));
  EXPECT_THAT(gated(Activation::swiglu, {.limit = 0}), HasSubstr("limit is 0"));
  EXPECT_THAT(gated(Activation::swiglu, {.limit = NAN}), HasSubstr("must be positive"));
  EXPECT_THAT(gated(Activation::swiglu, {.alpha = INFINITY}), HasSubstr("must be finite"));
}

TEST(LinearArguments, AnOutputMayNotOverlapAnInput) {
  Bytes memory(64);
  const TensorView codes = TensorView::contiguous(memory.data(), DType::int8, {8, 8});
  EXPECT_THAT(linear({}, codes, codes, codes).message(), HasSubstr("out overlaps a"));
}

}  // namespace
}  // namespace narrowcast::test
